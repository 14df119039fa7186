"""The fields of a typed Arrow batch, under dotted names."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from ..arrays import plain
from ..names import fold
from .vectors import is_ml_vector

_KEYS_LISTED = 1000


def batch_leaves(batch: pa.RecordBatch, wanted: Iterable[str] | None = None) -> list[tuple[str, pa.Array]]:
    """Each field that holds no further names. A map gives the keys that are wanted, or else those it has."""
    wanted = None if wanted is None else list(wanted)
    fields = zip(batch.schema.names, batch.columns, strict=True)
    return [leaf for name, array in fields for leaf in _leaves(name, array, wanted)]


def _leaves(name: str, array: pa.Array, wanted: list[str] | None) -> Iterator[tuple[str, pa.Array]]:
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    kind = array.type
    if pa.types.is_struct(kind) and not is_ml_vector(kind):
        for field, child in zip(kind, array.flatten(), strict=True):
            yield from _leaves(f"{name}.{field.name}", child, wanted)
    elif pa.types.is_map(kind) and kind.key_type in (pa.string(), pa.large_string()):
        if wanted is None:
            found = plain(array.keys).view(pa.binary()).unique()[:_KEYS_LISTED].to_pylist()
            keys = [key.decode(errors="replace") for key in found]
        else:
            inside = [each for each in wanted if fold(each).startswith(f"{fold(name)}.")]
            keys = list(dict.fromkeys(each.split(".", name.count(".") + 1)[-1] for each in inside))
        for key in keys:
            yield f"{name}.{key}", pc.map_lookup(array, pa.scalar(key, kind.key_type), "last")
    else:
        yield name, array
