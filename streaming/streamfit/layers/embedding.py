"""An embedding of raw ids."""

from __future__ import annotations

from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from streamfit.layers.base import Configured, Tensor, serializable
from streamfit.layers.id_index import NO_ID
from streamfit.layers.id_map import DEFAULT, FIRST_ROW, NOTHING, IdMap

_HASH_BUCKETS = 2**63 - 1


def hashed(texts: Tensor) -> Tensor:
    """A 63-bit fingerprint of each string, which is the same on every machine."""
    return tf.strings.to_hash_bucket_fast(texts, _HASH_BUCKETS)


def hashed_or_none(texts: Tensor) -> Tensor:
    return tf.where(tf.strings.length(texts) > 0, hashed(texts), NO_ID)


@serializable
class IdEmbedding(Configured):
    """Gives each raw id, a string or an integer, a vector of its own.

    An id is admitted at its `min_count`-th sighting in training, and shares a default vector until then. It loses its
    row after `expire_after` rows without a sighting, or when the table is at `capacity`. An empty string and a masked
    value give zeros. `combiner` pools each row's ids into one vector. To share a table, call the layer again.
    """

    def __init__(
        self,
        output_dim: int,
        capacity: int = 1 << 18,
        min_count: int = 1,
        expire_after: int | None = None,
        combiner: Literal["sum", "mean", "sqrtn"] | None = None,
        embeddings_initializer: Any = "uniform",
        **keywords: Any,
    ) -> None:
        sizes = {"output_dim": output_dim, "capacity": capacity, "min_count": min_count, "expire_after": expire_after}
        for key, size in sizes.items():
            if not (isinstance(size, int | np.integer) and size > 0) and (key, size) != ("expire_after", None):
                raise ValueError(f"IdEmbedding's `{key}` must be a whole number above 0, not {size!r}.")
        if combiner not in (None, "sum", "mean", "sqrtn"):
            raise ValueError(f'IdEmbedding\'s `combiner` must be "sum", "mean" or "sqrtn", not {combiner!r}.')
        initializer = keras.initializers.get(embeddings_initializer)
        others = {"combiner": combiner, "embeddings_initializer": keras.initializers.serialize(initializer)}
        super().__init__(sizes | others, **keywords)
        self.output_dim, self.combiner = output_dim, combiner
        self.title = self.name
        """What metrics call the table."""
        self.supports_masking, self.supports_jit = True, False
        self.map = IdMap(capacity, min_count, expire_after)
        self.table = keras.layers.Embedding(
            FIRST_ROW + capacity, output_dim, initializer, name="table", dtype=self.dtype_policy
        )
        with keras.name_scope(self.name, caller=self):
            self.table.build()
        with tf.init_scope():
            self._exported = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int32, DEFAULT)
        self.publish()

    def call(self, inputs: Tensor, mask: Tensor = None, training: bool | None = None) -> Tensor:
        rows = self.rows(inputs, mask, bool(training) and self.trainable)
        vectors = self.embed(rows)
        if not self.combiner or rows.shape.rank < 2:
            return vectors
        count = tf.maximum(tf.math.count_nonzero(rows, 1, dtype=vectors.dtype), 1)[..., None]
        return tf.reduce_sum(vectors, 1) / count ** {"sum": 0, "mean": 1, "sqrtn": 0.5}[self.combiner]

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        kept = (input_shape[0], *input_shape[2:]) if self.combiner else input_shape
        return (*kept, self.output_dim)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor = None) -> Tensor:
        return None if self.combiner else previous_mask

    def keys(self, inputs: Any, mask: Tensor) -> Tensor:
        """The int64 for each id."""
        if not (inputs.dtype == tf.string or inputs.dtype.is_integer):
            raise TypeError(
                f"IdEmbedding takes strings or integers, not {inputs.dtype.name}, which would round large ids. "
                'Give its Input dtype="string" or "int64".'
            )
        keys = hashed_or_none(inputs) if inputs.dtype == tf.string else tf.cast(inputs, tf.int64)
        if mask is None:
            return keys
        return tf.where(mask[(..., *[None] * (keys.shape.rank - mask.shape.rank))], keys, NO_ID)

    def rows(self, inputs: Any, mask: Tensor, training: bool) -> Tensor:
        """As `Sighting.rows`. The service puts its own in this method's place, which runs ahead of the steps."""
        keys = self.keys(inputs, mask)
        rows = tf.py_function(self._sight, [keys], tf.int32) if training else self._exported.lookup(keys)
        return tf.ensure_shape(rows, keys.shape)

    def embed(self, rows: Tensor) -> Tensor:
        """An id that this step admits gets the default vector, as it would if served, and keeps its own gradient."""
        own, rows = self.table(tf.abs(rows)), rows[..., None]
        default = tf.stop_gradient(self.table(tf.constant(DEFAULT)))
        vectors = tf.where(rows < 0, default + (own - tf.stop_gradient(own)), own)
        return tf.where(rows == NOTHING, tf.zeros([], own.dtype), vectors)

    def reset(self, rows: np.ndarray) -> Tensor:
        """Gives freed rows new initial values, and returns them. These depend only on which rows they are."""
        initializer = self.table.embeddings_initializer
        if "seed" in (config := initializer.get_config()):
            initializer = type(initializer).from_config(config | {"seed": int(rows.sum() % 2**31)})
        values = initializer((len(rows), self.output_dim), dtype=self.table.variable_dtype)
        self.table.embeddings.value.scatter_update(tf.IndexedSlices(values, tf.constant(rows)))
        return values

    def publish(self) -> None:
        """Copies the map into the lookup table that inference and a SavedModel use."""
        ids, rows = self.map.contents()
        self._exported.remove(self._exported.export()[0])
        self._exported.insert(np.append(ids, NO_ID), np.append(rows, np.int32(NOTHING)))

    def save_own_variables(self, store: Any) -> None:
        store["0"], store["1"] = self.map.entries, self.map.counters

    def load_own_variables(self, store: Any) -> None:
        self.map.entries[:], self.map.counters[:] = store["0"], store["1"]
        self.map.reindex()
        self.publish()

    def _sight(self, keys: Tensor) -> np.ndarray:
        """One step of Keras's own `fit`, in which an optimizer's slots for a freed row are not reset."""
        ids = keys.numpy().ravel()
        rows, freed = self.map.sight(ids, np.array([len(ids)]), np.array([len(keys)]))
        if freed:
            self.reset(freed[0])
            self.publish()
        else:
            self._exported.insert(ids[rows < 0], -rows[rows < 0])
        return rows.reshape(keys.shape)
