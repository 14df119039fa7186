"""Text to numbers. Arrow reads the plain spellings, and `respell` defines all the others."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..arrays import flags, lengths_of, nulls

# A digit can match in only one way, or a long run of them would take quadratic time to refuse.
PLAIN = r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
MISSING_WORDS = frozenset({"", "na", "n/a", "#n/a", "<na>", "null", "none", "\\n", "?"})
_WORDS = {"true": "1", "false": "0"}
_PLAIN = re.compile(rf"{PLAIN}|[+-]?(?:nan|inf|infinity)")
_AMBIGUOUS = r"[+-]?[1-9][0-9]{0,2}[%s][0-9]{3}"
_EITHER_MARK = re.compile(_AMBIGUOUS % ".,")
# One separator throughout: in 1 234,567 the comma is decimal.
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9][0-9]{0,2}([, '\u2019\xa0\u202f])[0-9]{3}(?:\1[0-9]{3})*(?:\.[0-9]*)?"),
    ",": re.compile(r"[+-]?[1-9][0-9]{0,2}([. '\u2019\xa0\u202f])[0-9]{3}(?:\1[0-9]{3})*(?:,[0-9]*)?"),
}
_BLOCK = 8192  # One odd value sends only this many on to the slower steps.


class Reading(IntEnum):
    """The outcome of reading one text as a number."""

    NUMBER = 0
    MISSING = 1
    INVALID = 2
    AMBIGUOUS = 3


@dataclass(frozen=True)
class Notation:
    """How numbers are written."""

    marks: str = "."
    """The decimal marks that may occur."""
    grouped: bool = False
    """Whether thousands may be set apart."""
    trusted: str = "."
    """The mark that is decimal even before three digits, where it could also set thousands apart."""


POINT = Notation()


def respell(text: str, notation: Notation) -> str | Reading:
    """The plain spelling of a number, or why the text has none."""
    text = text.strip().lower().replace("\u2212", "-")
    if text in MISSING_WORDS:
        return Reading.MISSING
    if text in _WORDS:
        return _WORDS[text]
    if len(notation.marks) > 1 and _EITHER_MARK.fullmatch(text):
        return text.replace(",", ".") if text[-4] == notation.trusted else Reading.AMBIGUOUS
    for mark in notation.marks:
        if notation.grouped and _GROUPED[mark].fullmatch(text):
            return re.sub(f"[^-0-9{mark}]", "", text).replace(",", ".")
        if (mark == "." or "." not in text) and _PLAIN.fullmatch(spelled := text.replace(mark, ".")):
            return spelled
    return Reading.INVALID


def read_numbers(text: pa.Array, notation: Notation) -> tuple[np.ndarray, np.ndarray]:
    """The value of each string as float64, and its `Reading`."""
    values = np.zeros(len(text))
    readings = (nulls(text) | (lengths_of(text) == 0)).astype(np.uint8)
    for start in range(0, len(text), _BLOCK):
        block, where = text.slice(start, _BLOCK), slice(start, start + _BLOCK)
        if readings[where].any():
            present = np.flatnonzero(readings[where] == Reading.NUMBER)
            values[start + present], readings[start + present] = _read_block(block.take(present), notation)
        else:
            values[where], readings[where] = _read_block(block, notation)
    return values, readings


def _read_block(text: pa.Array, notation: Notation) -> tuple[np.ndarray, np.ndarray | int]:
    if notation.trusted == ".":
        try:
            # A failing cast is slow for each value that it fails on, so try a few first.
            text.slice(0, 4).cast(pa.float64())
            return text.cast(pa.float64()).to_numpy(), Reading.NUMBER
        except pa.ArrowInvalid:
            pass
    values, readings = np.zeros(len(text)), np.zeros(len(text), np.uint8)
    raw = pc.ascii_trim_whitespace(text).view(pa.binary())
    simple = _matches(raw, PLAIN.replace(r"\.", f"[{notation.marks}]"))
    if doubtful := notation.marks.replace(notation.trusted, ""):
        simple &= ~_matches(raw, _AMBIGUOUS % doubtful)
    spelled = pc.replace_substring(raw.filter(simple), ",", ".")
    values[simple] = spelled.view(pa.string()).cast(pa.float64()).to_numpy()

    others = raw.filter(~simple).dictionary_encode()
    results = [respell(each.decode(errors="replace"), notation) for each in others.dictionary.to_pylist()]
    index = others.indices.to_numpy()
    values[~simple] = np.array([float(each) if isinstance(each, str) else 0 for each in results])[index]
    readings[~simple] = np.array([0 if isinstance(each, str) else each for each in results])[index]
    return values, readings


def _matches(text: pa.Array, pattern: str) -> np.ndarray:
    return flags(pc.match_substring_regex(text, f"^(?:{pattern})$"))
