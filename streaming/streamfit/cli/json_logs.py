"""One JSON object a line on stdout, for a log collector."""

from __future__ import annotations

import json
import logging
from dataclasses import asdict
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streamfit.observability.state import BatchDone


def write(level: str, message: str, **fields: Any) -> None:
    line = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "level": level, "message": message, **fields}
    print(json.dumps(line) + "\n", end="", flush=True)  # in one write, as several threads log


def write_batch(done: BatchDone) -> None:
    head = done.manifest
    fields = {"commit": head.sequence, "batch": head.batches, "rows": head.batch_rows.model_dump()}
    fields |= {"seconds": done.seconds, "phases": done.phases, "first_reject": done.first_reject}
    fields |= {"rejects": [asdict(each) for each in done.causes]}
    if head.join:
        fields |= {"waiting": head.rows.waiting, "labels_read": done.labels_read}
    if head.challengers:
        fields["models"] = {name: each.standing() for name, each in head.accounts.items()}
    if head.catch_up:
        fields[head.catch_up[0]] = head.catch_up[1]
    write("info", "committed", **fields, scores=head.scores if head.batch_rows.trained else {})


class JsonMessages(logging.Handler):
    """Writes each log record as one JSON line."""

    def emit(self, record: logging.LogRecord) -> None:
        write(record.levelname.lower(), self.format(record))
