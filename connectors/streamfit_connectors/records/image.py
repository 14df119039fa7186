"""The decoder of PNG and JPEG: one picture a file or message, labelled by its file's folder."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import BinaryIO
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from .base import BaseFormat
from .checks.pictures import JPEG, PNG, is_picture_shape
from .conform import conform
from .contract import Cause, Column, Decoded, Span
from .files import misfit, read_at
from .infer import SAMPLE_RECORDS
from .messages import read_messages, sample_messages
from .names import Names, find_column
from .rejects import BadInput, Faults, merge, no_rows, printable, too_large

_FIELDS = {"image": "binary", "label": "string", "path": "string"}
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:(?://[^/]*)?(?=/)")


class ImageFormat(BaseFormat):
    """Decodes pictures to `image`, `label` and `path`. A column with a picture's shape is `image` by any name."""

    splittable = False

    def infer_file(self, file: BinaryIO, name: str) -> list[Column]:
        if not read_at(file, 0, len(PNG)).startswith((PNG, JPEG)):
            return []
        return [Column(field, dtype, loose=True) for field, dtype in _FIELDS.items()]

    def infer_values(self, values: pa.Array) -> list[Column]:
        sample = sample_messages(values, self._options, SAMPLE_RECORDS)
        found = any(message.startswith((PNG, JPEG)) for message in sample)
        return [Column("image", "binary", loose=True)] if found else []

    def read_values(self, values: pa.Array, columns: Sequence[Column]) -> Decoded:
        def decode(messages: pa.Array, positions: np.ndarray) -> Decoded:
            faults = Faults(positions, lambda row: messages[row].as_py())
            others = [not message.startswith((PNG, JPEG)) for message in messages.to_pylist()]
            faults.add(np.flatnonzero(others), Cause.MALFORMED, "the message is neither PNG nor JPEG")
            if lacking := Names(_fields(messages, columns)).lacking(columns):
                faults.add(faults.good(), Cause.MISSING_COLUMN, f"a message has no folder, so {lacking}")
            good = faults.good()
            rows = self._check(_fields(messages.take(good), columns), columns, positions[good], "")
            return merge([rows], columns, len(messages), faults.rejects())

        return read_messages(values, columns, self._options, decode)

    def _read_span(self, file: BinaryIO, name: str, columns: Sequence[Column], span: Span) -> Iterator[Decoded]:
        name, limit = printable(name), self._options.max_record_bytes
        data = read_at(file, 0, max(limit + 1, len(PNG)))
        if not data.startswith((PNG, JPEG)):
            raise misfit(data[:8192], "image")
        if len(data) > limit:
            raise BadInput(Cause.TOO_LARGE, too_large(limit))
        fields = _fields(pa.array([data], pa.binary()), columns)
        fields["label"] = pa.array([_folder(name) or None], pa.string())
        fields["path"] = pa.array([name], pa.string())
        yield self._check(fields, columns, np.zeros(1, np.int64), name)

    def _check(
        self, fields: dict[str, pa.Array], columns: Sequence[Column], positions: np.ndarray, shown: str
    ) -> Decoded:
        if not len(positions):
            return no_rows(columns)
        pixels = self._options.max_image_pixels
        return conform(pa.record_batch(fields), columns, positions=positions, record=lambda _: shown, max_pixels=pixels)


def _fields(pictures: pa.Array, columns: Sequence[Column]) -> dict[str, pa.Array]:
    aliases = [
        column.name for column in columns if is_picture_shape(column.shape) and not find_column(column.name, _FIELDS)
    ]
    return dict.fromkeys(["image", *aliases], pictures)


def _folder(name: str) -> str:
    if scheme := _SCHEME.match(name):
        return unquote(PurePosixPath(name[scheme.end() :]).parent.name)
    return PurePosixPath(name).parent.name
