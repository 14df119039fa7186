"""Embeds all of a model's ids, lists of ids, words and times."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from streamfit.layers.base import Configured, Tensor, layer_name, serializable
from streamfit.layers.embedding import IdEmbedding
from streamfit.layers.fields import Field, Inputs, fields_of
from streamfit.protocol.features import Features

COMMON_TABLE = "ids"
_MOST_IDS = 1 << 20
_MOST_VALUES = 1 << 24
"""Both bound the common table's capacity, unless that is given."""


class _FieldTable(IdEmbedding):
    """A table whose ids are made of several inputs."""

    def __init__(self, fields: Sequence[Field], *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.__dict__["fields"] = fields
        self.title = fields[0].owner or COMMON_TABLE

    def keys(self, inputs: Inputs, mask: Tensor) -> Tensor:
        keys = tf.concat([each.keys(inputs) for each in self.fields], 1)
        return tf.ensure_shape(keys, [None, sum(each.width for each in self.fields)])


@serializable
class Ids(Configured):
    """Gives a vector for each field, shaped (rows, fields, output_dim).

    A field is an id, a list of ids, a text, its words, or a time's hour, weekday or month. `bins` adds each number's
    place on a logarithmic scale, and `pairs` each pair of ids. A feature that sets `min_count`, `expire_after` or
    `capacity` has a table of its own. All others lie in one, which is faster, and whose `capacity` goes where needed.
    """

    def __init__(
        self,
        features: Features,
        output_dim: int,
        capacity: int | None = None,
        bins: bool = False,
        pairs: bool = False,
        embeddings_initializer: Any = "zeros",
        **keywords: Any,
    ) -> None:
        arguments = {"features": features, "output_dim": output_dim, "capacity": capacity, "bins": bins, "pairs": pairs}
        initializer = keras.initializers.serialize(keras.initializers.get(embeddings_initializer))
        super().__init__(arguments | {"embeddings_initializer": initializer}, **keywords)
        fields = fields_of(features, bins, pairs)
        self.count, self.output_dim = max(len(fields), 1), output_dim
        self.supports_masking = True
        self.tables = []
        for owner in dict.fromkeys(each.owner for each in fields):
            common = {"capacity": min(_MOST_IDS, _MOST_VALUES // output_dim) if capacity is None else capacity}
            table = _FieldTable(
                [each for each in fields if each.owner == owner],
                output_dim,
                **(features[owner].table_settings if owner else common),
                embeddings_initializer=embeddings_initializer,
                name=layer_name("ids_of", owner) if owner else COMMON_TABLE,
            )
            table.built = True
            self.tables.append(table)

    @property
    def field_names(self) -> list[str]:
        """In the order of the output. A migration goes by them."""
        return [f"{each.name} in {table.title}" for table in self.tables for each in table.fields] or [""]

    def table_of(self, field: int) -> IdEmbedding | None:
        return next(iter([table for table in self.tables for _ in table.fields][field:]), None)

    def is_shared(self, field: int) -> bool:
        """Whether that field's ids are also another's."""
        return any([each.is_shared for table in self.tables for each in table.fields][field : field + 1])

    def call(self, inputs: Inputs, training: bool | None = None) -> Tensor:
        return self.pooled(inputs, training)[0]

    def pooled(self, inputs: Inputs, training: bool | None) -> tuple[Tensor, Tensor]:
        """The vectors, and what each was multiplied by: a list's sum is divided by the root of its length."""
        if not self.tables:
            vectors = tf.zeros([tf.shape(keras.tree.flatten(inputs)[0])[0], 1, self.output_dim])
            return vectors, tf.ones_like(vectors[..., :1])
        vectors, factors = [], []
        for table in self.tables:
            rows = table.rows(inputs, None, bool(training) and self.trainable)
            widths = [
                sum(not each.is_list for each in table.fields),
                *(each.width for each in table.fields if each.is_list),
            ]
            (_, *list_rows), (singles, *lists) = tf.split(rows, widths, 1), tf.split(table.embed(rows), widths, 1)
            vectors.append(singles)
            factors.append(tf.ones_like(singles[..., :1]))
            for listed, values in zip(list_rows, lists, strict=True):
                factors.append(
                    tf.math.rsqrt(tf.maximum(tf.math.count_nonzero(listed, 1, dtype=tf.float32), 1))[:, None, None]
                )
                vectors.append(tf.reduce_sum(values, 1, keepdims=True) * factors[-1])
        return tf.concat(vectors, 1), tf.concat(factors, 1)

    def compute_output_spec(self, inputs: Inputs, training: bool | None = None) -> Any:
        return keras.KerasTensor((None, self.count, self.output_dim))

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> None:
        return None
