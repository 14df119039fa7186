"""How each kind of feature is read from a source, and in what type a request carries it."""

from __future__ import annotations

from streamfit.protocol.features import DEFAULT_LENGTH, Feature
from streamfit_connectors.records.contract import UNKNOWN, Column


def column_of(name: str, feature: Feature) -> Column:
    """A missing value becomes NaN, an empty text or an empty list."""
    longest = (feature.max_length or DEFAULT_LENGTH,)
    match feature.kind:
        case "time":
            return Column(name, "float64", fill=UNKNOWN, fill_non_finite=True, form="time", day_first=feature.day_first)
        case "number" | "number_or_id":
            # A float32 would take large ids that are close together for one.
            dtype = "float32" if feature.kind == "number" else "float64"
            return Column(name, dtype, fill=UNKNOWN, fill_non_finite=True)
        case "vector":
            return Column(name, "float32", (feature.size or 1,), fill=UNKNOWN, fill_non_finite=True)
        case "numbers":
            return Column(name, "float32", longest, fill=UNKNOWN, fill_non_finite=True, ragged=True, truncate="start")
    text = Column(name, "string", fill="", form="numeric id" if is_numeric(feature.dtype) else "id")
    if feature.kind == "ids":
        return Column(name, "string", longest, fill="", ragged=True, truncate="start", form=text.form)
    return text


def raw_dtype(feature: Feature) -> str | None:
    """The type in which the source holds the feature, where a request could not give the model's own."""
    if feature.kind == "time":
        return None if is_numeric(feature.dtype) else "string"
    if feature.dtype == "bool":
        return "bool"
    if feature.kind in ("id", "ids", "text") and is_numeric(feature.dtype):
        return "int64" if "int" in str(feature.dtype) else "float64"
    return None


def is_numeric(dtype: str | None) -> bool:
    return bool(dtype) and ("int" in str(dtype) or "float" in str(dtype))
