"""Cuts a partition into what is sent. The cuts depend on the rows alone, so a task that runs again makes the same."""

from __future__ import annotations

import itertools
import pickle
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from pyspark import cloudpickle

from streamfit.tfos.messages import Piece

_PIECE_BYTES = 64 << 10
_PIECE_ROWS = 128
_SHARE_BYTES = 2 << 20
_SHARE_ROWS = 4096


def pieces_of(rows: Iterable[Any]) -> Iterator[Piece]:
    """A few rows at a time stay in the processor's cache and away from the garbage collector, here and on the node."""
    remaining, size = iter(rows), 1
    while taken := list(itertools.islice(remaining, size)):
        yield (piece := _piece(taken))
        size = min(_PIECE_BYTES * len(taken) // len(piece.data) + 1, _PIECE_ROWS)


def chunks_of(pieces: Iterable[Piece], workers: int) -> Iterator[list[list[Piece]]]:
    """Each has a share for each worker. The first shares get the spare rows."""
    held: deque[Piece] = deque()
    rows = size = 0
    for piece in itertools.chain(pieces, [None]):
        if piece:
            held.append(piece)
            rows, size = rows + piece.rows, size + len(piece.data)
        if rows and (piece is None or size >= _SHARE_BYTES * workers or rows >= _SHARE_ROWS * workers):
            yield [_take(held, len(range(rank, rows, workers))) for rank in range(workers)]
            rows = size = 0


def count_rows(pieces: Iterable[Piece]) -> int:
    return sum(count for count, _ in pieces)


def _take(held: deque[Piece], wanted: int) -> list[Piece]:
    share = []
    while wanted:
        if (piece := held.popleft()).rows > wanted:
            rows = pickle.loads(piece.data)
            piece = _piece(rows[:wanted])
            held.appendleft(_piece(rows[wanted:]))
        share.append(piece)
        wanted -= piece.rows
    return share


def _piece(rows: list[Any]) -> Piece:
    return Piece(len(rows), cloudpickle.dumps(rows, pickle.HIGHEST_PROTOCOL))
