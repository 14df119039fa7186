"""TFRecord files through Spark's own text reader and writer, which need no extra jar."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import pyarrow as pa

from streamfit.ingest.files import Opener
from streamfit.protocol.errors import InputError
from streamfit_connectors.records.files import framed, masked_crc
from streamfit_connectors.records.formats import FormatOptions
from streamfit_connectors.records.rejects import BadInput
from streamfit_connectors.records.tfrecord import TfRecordFormat

_RUN_BYTES = 4 << 20
_NO_FEATURES = b"\x0a\x00"
"""An empty `features` field. Protobuf merges it into the one before, so the Example stays the same."""


def as_lines(examples: Iterable[bytes]) -> Iterator[bytearray]:
    """Pieces of a TFRecord file, to each of which the text writer adds the line feed that was cut off.

    So the file must end in a line feed too, and the last Example is padded until its checksum does.
    """
    pending, last = bytearray(), None
    for example in examples:
        if last is not None:
            pending += framed(last)
        last = example
        if len(pending) > _RUN_BYTES and (cut := pending.rfind(b"\n")) >= 0:
            yield pending[:cut]
            del pending[: cut + 1]
    if last is not None:
        while not masked_crc(last).endswith(b"\n"):
            last += _NO_FEATURES
        yield (pending + framed(last))[:-1]


def read_records(opener: Opener, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    run: list[bytes] = []
    size = 0
    for record in _records(opener, batches):
        run.append(record)
        if (size := size + len(record)) > _RUN_BYTES:
            yield pa.record_batch([pa.array(run, pa.binary())], ["record"])
            run, size = [], 0
    yield pa.record_batch([pa.array(run, pa.binary())], ["record"])


def _records(opener: Opener, batches: Iterator[pa.RecordBatch]) -> Iterator[bytes]:
    reader = TfRecordFormat(FormatOptions(format="tfrecord", max_record_bytes=1 << 29))
    for split, file in opener(batches):
        if isinstance(file, OSError):
            raise file
        good = 0
        try:
            for record in reader.payloads(file):
                if isinstance(record, BadInput):
                    raise record
                good += 1
                yield record
        except BadInput as error:
            raise InputError(f"{split.name}, record {good + 1}: {error.reason}.") from None
