"""The source's columns as a model is matched with them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from streamfit.config.settings import ALL_INPUTS, DEFAULT_MAX_LENGTH, ModelSettings
from streamfit.config.validation import nearest
from streamfit.protocol.errors import InputError
from streamfit.protocol.features import Feature, Features
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.names import find_column, listing


class SourceColumns:
    """The columns that the source has, and the settings that say how to read them."""

    def __init__(self, fields: Sequence[Column], settings: ModelSettings, features: Features | None) -> None:
        self.settings = settings
        self.declared: Mapping[str, Feature] = features or {}
        """The features that the builder was given."""
        self.fields = {field.name: field for field in fields}
        spoken_for = {find_column(name, self.fields) for name in (*settings.labels, settings.weight) if name}
        chosen = (settings.inputs,) if isinstance(settings.inputs, str) else settings.inputs
        self.features = list(self.declared or chosen or (name for name in self.fields if name not in spoken_for))
        # Labels that leave no other column are an autoencoder's. One lone number is more likely a mistake.
        if not self.features and sum(field.size for field in map(self.get, settings.labels) if field) > 1:
            self.features = list(settings.labels)

    def get(self, name: str) -> Column | None:
        return self.fields.get(find_column(name, self.fields) or "")

    def require(self, name: str) -> Column:
        if not (field := self.get(name)):
            raise InputError(
                f"The source has no column {name!r}. Found: {listing(list(self.fields))}.{nearest(name, self.fields)}"
            )
        return field

    def picture(self, size: int) -> str | None:
        """The only column of bytes among the features. If they cannot fill an input of that size, among the labels."""
        features = {name: field for name in self.features if (field := self.get(name))}
        found = [name for name, field in features.items() if field.dtype == "binary"]
        if size and not (found or self.settings.inputs or sum(field.size for field in features.values()) == size):
            found = [name for name in self.settings.labels if (field := self.get(name)) and field.dtype == "binary"]
        return found[0] if len(found) == 1 else None

    def joined(self, name: str, dtype: str) -> Column:
        """The one feature, or else all of them side by side."""
        if not self.features:
            raise InputError(
                f"No column is left to feed the model. Found: {listing(list(self.fields))}. "
                f'For an autoencoder, set label = "{ALL_INPUTS}".'
            )
        fields = [self.require(feature) for feature in self.features]
        if len(fields) == 1:
            return Column(fields[0].name, dtype, fields[0].shape or (1,))
        if unfit := [each.name for each in fields if each.shape]:
            raise InputError(
                f"The model's one input cannot be joined from {listing(self.features)}, as {listing(unfit)} "
                "holds vectors. Name its column with `inputs`, or name the model's Input after it."
            )
        return Column(name, dtype, (len(fields),), parts=tuple(self.features))

    def ragged(self, column: Column, step: tuple[int, ...]) -> Column:
        """The column as a list of any length, whose steps have that shape."""
        column = replace(column, shape=(1, *step), ragged=True, truncate=self.settings.truncate)
        usual = field.size // column.step_size if (field := self.get(column.name)) else 0
        return replace(column, shape=(self.settings.max_length or max(DEFAULT_MAX_LENGTH, usual), *step))
