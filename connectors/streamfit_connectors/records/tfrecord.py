"""The decoder of `tf.train.Example`, in TFRecord files or as messages. It needs no TensorFlow."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from . import files
from .base import BaseFormat
from .contract import Cause, Column, Decoded, Span
from .framing import wrong_content
from .gather import Parsed, Record, gather, parse_messages, parse_sample, sample
from .infer import infer_objects
from .names import fold
from .rejects import BadInput, too_large

_HEADER_BYTES = 12
_CRC_BYTES = 4
_DTYPES = {"float_list": np.float32, "int64_list": np.int64}


class TfRecordFormat(BaseFormat):
    """Decodes `tf.train.Example` records. Nothing marks where one begins, so a file is not split."""

    splittable = False

    def infer_file(self, file: BinaryIO, name: str) -> list[Column]:
        return _infer(sample(self._records(file)))

    def infer_values(self, values: pa.Array) -> list[Column]:
        return _infer(parse_sample(values, self._options, _parse))

    def _read_span(self, file: BinaryIO, name: str, columns: Sequence[Column], span: Span) -> Iterator[Decoded]:
        return gather(self._records(file, _ragged(columns)), columns, self._options)

    def read_values(self, values: pa.Array, columns: Sequence[Column]) -> Decoded:
        return parse_messages(values, columns, self._options, partial(_parse, lists=_ragged(columns)))

    def _records(self, file: BinaryIO, lists: Collection[str] = ()) -> Iterator[Parsed]:
        for data in self.payloads(file):
            try:
                yield Parsed(data) if isinstance(data, BadInput) else Parsed(_parse(data, lists), len(data))
            except BadInput as error:
                yield Parsed(error)

    def payloads(self, file: BinaryIO) -> Iterator[bytes | BadInput]:
        """Each record's bytes, or what is wrong with it. Damage that hides the next record is raised."""
        stream = _Stream(self._blocks(file))
        limit = self._options.max_record_bytes
        while header := stream.read(_HEADER_BYTES):
            if len(header) < _HEADER_BYTES:
                raise _cut_off()
            if files.masked_crc(header[:8]) != header[8:]:
                place = f"at byte {stream.position - _HEADER_BYTES:,}"
                reason = f"a record's length fails its checksum {place}, so the rest of the file is lost"
                raise BadInput(Cause.UNREADABLE_FILE, reason)
            size = int.from_bytes(header[:8], "little")
            data = stream.read(size, keep=size <= limit)
            if len(checksum := stream.read(_CRC_BYTES)) < _CRC_BYTES:
                raise _cut_off()
            if size > limit:
                yield BadInput(Cause.TOO_LARGE, too_large(limit))
            elif files.masked_crc(data) != checksum:
                yield BadInput(Cause.MALFORMED, "the record fails its checksum")
            else:
                yield data

    def _blocks(self, file: BinaryIO) -> Iterator[bytes]:
        head = files.read_at(file, 0, _HEADER_BYTES)
        # A record's length can begin with the two bytes that mark gzip.
        gzipped = head.startswith(files.GZIP) and not files.data_format(head)
        blocks = files.gunzip(file, self._options) if gzipped else files.raw_blocks(file)
        head = b""
        while len(head) < _HEADER_BYTES and (block := next(blocks, b"")):
            head += block
        if files.data_format(head) != "tfrecord":
            raise files.misfit(head, "tfrecord")
        return chain([head], blocks)


class _Stream:
    """Reads a number of bytes from a run of blocks."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._block = b""
        self._at = 0
        self.position = 0

    def read(self, size: int, keep: bool = True) -> bytes:
        pieces = []
        while size:
            if self._at == len(self._block):
                self._block, self._at = next(self._blocks, b""), 0
            if not (piece := self._block[self._at : self._at + size]):
                break
            self._at += len(piece)
            self.position += len(piece)
            size -= len(piece)
            if keep:
                pieces.append(piece)
        return b"".join(pieces)


def _cut_off() -> BadInput:
    return BadInput(Cause.UNREADABLE_FILE, "the TFRecord file is cut off inside a record")


def _ragged(columns: Sequence[Column]) -> set[str]:
    return {fold(column.name) for column in columns if column.ragged}


def _parse(data: bytes, lists: Collection[str] = ()) -> Record:
    """A feature with one value becomes a scalar. One with none is missing, unless it is among the `lists`."""
    try:
        features = example_class().FromString(data).features.feature
    except DecodeError:
        if reason := wrong_content(data, "a tf.train.Example"):
            raise BadInput(Cause.WRONG_FORMAT, reason) from None
        raise BadInput(Cause.MALFORMED, "the record is not a tf.train.Example") from None
    record: dict[str, Any] = {}
    # The order of a protobuf map differs from process to process.
    for name in sorted(features):
        feature = features[name]
        kind = feature.WhichOneof("kind")
        values = getattr(feature, kind).value if kind else ()
        if len(values) < 2:
            record[name] = values[0] if values else [] if kind and fold(name) in lists else None
        else:
            record[name] = np.array(values, _DTYPES[kind]) if kind in _DTYPES else list(values)
    if not record:
        raise BadInput(Cause.MALFORMED, "the record is not a tf.train.Example, or has no features")
    return record


def _infer(records: list[Record]) -> list[Column]:
    return infer_objects([{name: _as_text(value) for name, value in each.items()} for each in records])


def _as_text(value: Any) -> Any:
    """An Example has one type for text and bytes, so only the content tells them apart."""
    if isinstance(value, list):
        return [_as_text(each) for each in value]
    try:
        return value.decode() if isinstance(value, bytes) and files.is_text(value) else value
    except UnicodeDecodeError:
        return value


@cache
def example_class() -> Any:
    """The messages of `tf.train.Example`, in a pool of their own so as not to clash with TensorFlow's."""
    field = descriptor_pb2.FieldDescriptorProto
    one = partial(field, label=field.LABEL_OPTIONAL, type=field.TYPE_MESSAGE)
    many = partial(field, label=field.LABEL_REPEATED, number=1)
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    feature = file.message_type.add(name="Feature")
    feature.oneof_decl.add(name="kind")
    lists = {"bytes": field.TYPE_BYTES, "float": field.TYPE_FLOAT, "int64": field.TYPE_INT64}
    for number, (name, kind) in enumerate(lists.items(), 1):
        file.message_type.add(name=name.title(), field=[many(name="value", type=kind)])
        feature.field.append(one(name=f"{name}_list", number=number, type_name=name.title(), oneof_index=0))
    features = file.message_type.add(
        name="Features", field=[many(name="feature", type=field.TYPE_MESSAGE, type_name="FeatureEntry")]
    )
    key = one(name="key", number=1, type=field.TYPE_STRING)
    value = one(name="value", number=2, type_name="Feature")
    features.nested_type.add(name="FeatureEntry", field=[key, value]).options.map_entry = True
    file.message_type.add(name="Example", field=[one(name="features", number=1, type_name="Features")])
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
