"""Runs a model on made-up rows, to learn what its layers do not declare. It leaves the model's state alone."""

from __future__ import annotations

import warnings
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from streamfit.learning import Tensor, keras_compat
from streamfit.learning.masking import pad_steps, with_mask
from streamfit.learning.packing import pack_inputs
from streamfit.protocol.schema import Packing
from streamfit_connectors.records.contract import Column

_ROWS = 3
_LONGEST_TRIED = 2048
_PADDING_TRIED = 4


@dataclass(frozen=True)
class Lengths:
    """What a model needs of the lengths of its lists."""

    shortest: int
    groups: tuple[tuple[str, ...], ...]
    """The ragged inputs. Those of one group must be equally long."""
    followed: tuple[str | None, ...]
    """For each output, the input for each of whose steps it has a value."""


class Probe:
    """A model, and made-up values for its inputs."""

    def __init__(self, model: keras.Model, packing: Packing, columns: Mapping[str, Column]) -> None:
        self._model = model
        self._packing: Packing = packing
        self._columns = columns
        self._lists = [name for name, column in columns.items() if column.ragged]

    def takes_any_rows(self) -> bool:
        """Whether the model gives a result for each row, however many there are."""
        length = lengths.shortest if self._lists and (lengths := self.lengths()) else 1
        results = {rows: self._run(self._inputs(length, rows=rows)) for rows in (1, 7)}
        return all(outputs and outputs[0].shape[:1] == (rows,) for rows, outputs in results.items())

    def lengths(self) -> Lengths | None:
        """None if the model does not take lists of every length from some shortest one up."""
        doubling = (2**power for power in range(_LONGEST_TRIED.bit_length()))
        if not (enough := next(filter(self._works, doubling), None)):
            return None
        shortest = bisect_left(range(enough), True, lo=enough // 2 + 1, key=self._works) if enough > 1 else 1
        usual = shortest + 1
        if not (self._works(usual) and self._works(usual + 1) and (before := self._run(self._inputs(usual)))):
            return None
        followed: list[str | None] = [None] * len(before)
        groups, rest = [], list(self._lists)
        while rest:
            group, after = self._varying_with(rest, usual)
            groups.append(group)
            rest = [name for name in rest if name not in group]
            for index, (old, new) in enumerate(zip(before, after, strict=False)):
                if old.shape[1:2] == (usual,) and new.shape[1:2] == (usual + 1,):
                    followed[index] = group[0]
        return Lengths(shortest, tuple(groups), tuple(followed))

    def ignores_padding(self, lengths: Lengths, masked: bool) -> bool:
        """Whether rows give the same results padded as alone. With `masked`, the padded inputs carry a mask."""
        length = lengths.shortest + 2
        inputs = self._inputs(length)
        padded = inputs | {name: pad_steps(inputs[name], length + _PADDING_TRIED) for name in self._lists}
        if masked:
            padded |= {name: with_mask(padded[name], tf.fill([_ROWS], length)) for name in self._lists}
        is_coarse = any(
            layer.compute_dtype in ("float16", "bfloat16") for layer in keras_compat.all_layers(self._model)
        )
        for weights in self._other_weights():
            alone, together = self._run(inputs, weights), self._run(padded, weights)
            if not alone or not together:
                return False
            for expected, found, follows in zip(alone, together, lengths.followed, strict=True):
                if follows and found.ndim < 3:  # a loss reduces the last axis before it applies a mask
                    return False
                if not _close(expected, found[:, :length] if follows else found, 2e-2 if is_coarse else 1e-4):
                    return False
        return True

    def _other_weights(self) -> Iterator[list[tuple[keras.Variable, Tensor]]]:
        """Values that training may reach. The initial ones can hide the padding: behind a zero, a ReLU or a maximum."""
        random = np.random.default_rng(0)
        embeddings = [each for each in keras_compat.all_layers(self._model) if isinstance(each, keras.layers.Embedding)]
        tables = {id(weight) for layer in embeddings for weight in layer.weights}
        for sign in (1, -1):
            moved = []
            for weight in self._model.trainable_weights:
                value = weight.value + tf.cast(random.normal(0, 0.1, weight.shape[-1:]), weight.dtype)
                moved.append((weight, sign * value if id(weight) in tables else value))
            yield moved

    def _varying_with(self, names: list[str], length: int) -> tuple[tuple[str, ...], list[np.ndarray]]:
        """The fewest lists that must grow if the first does, and the outputs when they have."""
        for size in range(len(names)):
            for others in combinations(names[1:], size):
                group = (names[0], *others)
                if outputs := self._run(self._inputs(length, longer=group)):
                    return group, outputs
        return tuple(names), []

    def _works(self, length: int) -> bool:
        """A convolution over too few steps may give nothing rather than fail, and pooling that is not finite."""
        outputs = self._run(self._inputs(length))
        return bool(outputs) and all(each.size and (each.dtype.kind != "f" or _is_sound(each)) for each in outputs)

    def _run(
        self, inputs: Mapping[str, Tensor], weights: list[tuple[keras.Variable, Tensor]] | None = None
    ) -> list[np.ndarray]:
        """The flattened outputs, or none if the model fails."""
        model = self._model
        with warnings.catch_warnings(), keras.StatelessScope(weights):
            warnings.simplefilter("ignore")
            try:
                x = pack_inputs(model, self._packing, dict(inputs))
                outputs = keras_compat.predict(model, x, training=False)
                flat = keras.tree.flatten(outputs)
                return [(tf.cast(each, tf.float64) if each.dtype.is_floating else each).numpy() for each in flat]
            except Exception:
                return []

    def _inputs(self, length: int, longer: tuple[str, ...] = (), rows: int = _ROWS) -> dict[str, Tensor]:
        random = np.random.default_rng(0)
        tensors = {}
        for name, column in self._columns.items():
            shape = (length + (name in longer), *column.shape[1:]) if column.ragged else column.shape
            values = random.choice(self._values(column), (rows, *shape))
            tensors[name] = tf.constant(values) if column.dtype == "string" else tf.cast(values, column.dtype)
        return tensors

    def _values(self, column: Column) -> list[Any]:
        """Values that any model should accept, and that differ from padding."""
        if column.dtype != "string":
            return [1] if column.bounds or not tf.as_dtype(column.dtype).is_floating else [1.0, 1.25, 1.5]
        lookups = [each for each in keras_compat.all_layers(self._model) if isinstance(each, keras.layers.StringLookup)]
        return [str(word) for each in lookups for word in each.get_vocabulary(False)[:2]] or ["a", "b", "c"]


def _is_sound(values: np.ndarray) -> bool:
    return bool((np.abs(values) < 1e30).all())


def _close(expected: np.ndarray, found: np.ndarray, tolerance: float) -> bool:
    if expected.shape != found.shape or expected.dtype.kind != "f":
        return np.array_equal(expected, found)
    return np.allclose(found, expected, rtol=tolerance, atol=tolerance / 10)
