"""The ids that are made of a model's features: values, words, bins, parts of a time, and pairs."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import tensorflow as tf

from streamfit.layers.base import Tensor
from streamfit.layers.embedding import hashed, hashed_or_none
from streamfit.layers.id_index import NO_ID
from streamfit.layers.numbers import FEW_NUMBERS, single_numbers
from streamfit.protocol.features import DEFAULT_LENGTH, Features

MOST_PAIRED = 8
"""Of more features than this, there would be too many pairs."""
_ODD = 0x2545F4914F6CDD1D
_BINS_PER_DOUBLING = 4
_DAY = 86_400
_YEAR = 365.2425 * _DAY
Inputs = Mapping[str, Tensor]


@dataclass(frozen=True)
class Field:
    """One id for each row, or a list of them, that a table embeds. Changing how they are made breaks checkpoints."""

    name: str
    keys: Callable[[Inputs], Tensor]
    """Gives int64s, shaped (rows, width)."""
    width: int = 1
    is_list: bool = False
    owner: str | None = None
    """The feature whose own table holds them, if it is not the common one."""
    is_shared: bool = False


def fields_of(features: Features, bins: bool, pairs: bool) -> list[Field]:
    """Single ids come first, and then lists."""
    singles, lists, paired = [], [], []
    numbers = single_numbers(features) if len(single_numbers(features)) <= FEW_NUMBERS else []
    for name, feature in features.items():
        root = feature.share or name
        owner, length = root if features[root].table_settings else None, feature.max_length or DEFAULT_LENGTH
        own = partial(Field, owner=owner, is_shared=root != name)
        if feature.kind in ("id", "text"):
            pool = root if feature.kind == "id" else name
            singles.append(own(f"{name} as {pool}", partial(_value, name, _salt(pool))))
        elif feature.kind == "number_or_id" and (name in numbers or owner):
            singles.append(own(f"{name} number", partial(_number, name, tf.identity, _salt(name))))
        if not owner and (feature.kind == "id" or (feature.kind == "number_or_id" and name in numbers)):
            paired.append(singles[-1])
        if feature.kind == "ids":
            lists.append(own(f"{name} list as {root}", partial(_last_ids, name, length, _salt(root)), length, True))
        elif feature.kind == "text":
            words = partial(_first_words, name, length, _salt(root, "word"))
            lists.append(own(f"{name} words as {root}", words, length, True))
        elif feature.kind == "time":
            parts = _TIME_PARTS.items()
            singles += [Field(f"{name} {key}", partial(_number, name, part, _salt(name, key))) for key, part in parts]
        elif bins and name in numbers:
            singles.append(Field(f"{name} bin", partial(_number, name, _bin, _salt(name, "bin"))))
    if pairs and len(paired) <= MOST_PAIRED:
        singles += [
            Field(f"{a.name} with {b.name}", partial(_pair, a, b)) for a, b in itertools.combinations(paired, 2)
        ]
    return [*singles, *lists]


def _salt(*words: str) -> int:
    """Keeps apart the ids of fields that lie in one table."""
    return int.from_bytes(hashlib.sha256("\0".join(words).encode()).digest()[:8], "little", signed=True)


def _value(name: str, salt: int, inputs: Inputs) -> Tensor:
    """A missing value is an id like any other."""
    return hashed(tf.reshape(inputs[name], [-1, 1])) + salt


def _number(name: str, rounded: Callable[[Tensor], Tensor], salt: int, inputs: Inputs) -> Tensor:
    values = rounded(tf.cast(tf.reshape(inputs[name], [-1, 1]), tf.float64))
    bits = tf.bitcast(tf.where(values == 0, tf.zeros([], tf.float64), values), tf.int64)  # there is a -0 too
    bits = tf.where(tf.math.is_finite(values), bits, 1)
    # A round float differs from the next in its high bits alone, which a pair's product would drop.
    return bits + tf.bitwise.right_shift(bits, 32) + salt


def _bin(values: Tensor) -> Tensor:
    """A bin on a logarithmic scale, which needs no statistics. The offset keeps a logarithm of 0 from a tie."""
    place = tf.floor(tf.math.log(tf.abs(values) + 1e-30) * (_BINS_PER_DOUBLING / 0.6931471805599453) + 1e-6)
    return tf.sign(values) * (place + 1000)


def _seconds(times: Tensor) -> Tensor:
    """Takes a number beyond the year 5000 for milliseconds, microseconds or nanoseconds."""
    for _ in range(3):
        times = tf.where(tf.abs(times) >= 1e11, times / 1000, times)
    return times


_TIME_PARTS: dict[str, Callable[[Tensor], Tensor]] = {
    "hour": lambda times: _seconds(times) % _DAY // 3600,
    "weekday": lambda times: _seconds(times) // _DAY % 7,
    "month": lambda times: _seconds(times) % _YEAR // (_YEAR / 12),
}


def _pair(first: Field, second: Field, inputs: Inputs) -> Tensor:
    return first.keys(inputs) * _ODD + second.keys(inputs)


def _salted(keys: Tensor, salt: int) -> Tensor:
    return tf.where(keys == NO_ID, keys, keys + salt)


def _last_ids(name: str, length: int, salt: int, inputs: Inputs) -> Tensor:
    keys = tf.pad(hashed_or_none(inputs[name]), [[0, 0], [0, length]], constant_values=NO_ID)
    ends = tf.reduce_max(tf.where(keys == NO_ID, 0, tf.range(tf.shape(keys)[1]) + 1), 1, keepdims=True)
    return _salted(tf.gather(keys, tf.maximum(ends - length, 0) + tf.range(length), batch_dims=1), salt)


def _first_words(name: str, length: int, salt: int, inputs: Inputs) -> Tensor:
    """Words are runs of letters and digits, in lower case. In Chinese and Japanese each character is one."""
    texts, places = tf.unique(tf.reshape(inputs[name], [-1]))
    texts = tf.strings.regex_replace(tf.strings.lower(texts, "utf-8"), r"[^\pL\pM\pN\p{So}]+", " ")
    texts = tf.strings.regex_replace(texts, r"[\p{Han}\p{Hiragana}\p{Katakana}\p{So}]", r" \0 ")
    words = tf.ragged.map_flat_values(hashed, tf.strings.split(texts)) + salt
    return tf.gather(words.to_tensor(NO_ID, shape=[None, length]), places)
