"""The range log: each micro-batch's input, recorded before it is trained, so that it can be read again.

A segment `ranges/GENERATION/FIRST-LAST.jsonl` has a line for each batch. It starts as one batch's, and is later
packed with its neighbours.
"""

from __future__ import annotations

import logging
import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from streamfit.protocol.disks import CHECKPOINT
from streamfit.protocol.errors import ConfigError
from streamfit.protocol.ranges import Position
from streamfit.store.fencing import FencingToken
from streamfit.store.reader import Store

log = logging.getLogger("streamfit")
PACKED_BATCHES = 256
_NAME = re.compile(r"([0-9]{12})-([0-9]{12})\.jsonl")


class Segment(NamedTuple):
    """A file of the log, by the batches that it covers."""

    first: int
    last: int


class RangeLog:
    """One generation's log. It can only be read until it is opened with a fencing token."""

    def __init__(self, store: Store, generation: int) -> None:
        self._store = store
        self._root = store.root
        self._folder = f"ranges/{generation}"
        self.uri = f"{store.root.uri}/{self._folder}"
        self._loose: list[tuple[Segment, bytes]] = []

    def reaches(self, batch: int) -> bool:
        """Whether every batch up to this one is in the log."""
        return any(each.last >= batch for each in self._chain(0))

    def peek(self, since: int) -> list[Position]:
        """Returns the ranges from batch `since` on, as far as a running driver leaves them to be read."""
        ranges: list[Position] = []
        with suppress(FileNotFoundError):
            for segment in self._chain(since):
                ranges += self._parse(segment, self._root.read(self._name(segment)))
        return [each for each in ranges if each.next_batch > since]

    def open(self, token: FencingToken, head: Position, source: str | None, since: int) -> list[Position]:
        """Returns the ranges from batch `since` on, and deletes those that cannot follow `head`."""
        self._token = token
        chain = list(self._chain(since))
        contents = [self._root.read(self._name(each)) for each in chain]
        ranges = [each for segment, data in zip(chain, contents, strict=True) for each in self._parse(segment, data)]
        if head.batch is None and any(each.source != source for each in ranges):  # the job has been corrected
            chain, contents, ranges = [], [], []
        strays = [each for each in self._segments() if each.last >= since and each not in chain]
        token.require_newest()  # or they may be a newer driver's
        for segment in strays:
            self._root.delete(self._name(segment))
        loose = takewhile(lambda each: each[0].first == each[0].last, zip(chain[::-1], contents[::-1], strict=True))
        self._loose = list(loose)[::-1]
        if since:  # earlier ranges are not needed, and runs may be too short ever to reach `tidy`
            with suppress(OSError):
                self._expire(head.generation)
        return [each for each in ranges if each.next_batch > since]

    def append(self, position: Position, first: int | None = None) -> None:
        """Records a range, which stands for all batches from `first` if that is given. It may be repeated."""
        assert position.batch is not None
        segment = Segment(position.batch if first is None else first, position.batch)
        self._write(segment, data := position.model_dump_json(exclude_defaults=True).encode() + b"\n")
        if first is None and (segment, data) not in self._loose[-1:]:
            self._loose.append((segment, data))

    def tidy(self, durable: Position) -> None:
        """Packs committed ranges into one file, and deletes offsets that precede every kept commit."""
        done = [each for each in self._loose[:PACKED_BATCHES] if each[0].last < durable.next_batch]
        if len(done) < PACKED_BATCHES:
            return
        try:
            self._write(packed := Segment(done[0][0].first, done[-1][0].last), b"".join(data for _, data in done))
            for each in self._segments():
                if each != packed and packed.first <= each.first and each.last <= packed.last:
                    self._root.delete(self._name(each))
            del self._loose[: len(done)]
            if durable.end is not None:  # offsets say how far a stream has been read, but a directory needs every name
                self._expire(durable.generation)
        except OSError as error:
            log.warning("The range log could not be tidied, and will be tried again: %s", error)

    def _expire(self, generation: int) -> None:
        kept = (each.position for each in self._store.history())
        needed = min((each.next_batch for each in kept if each.generation == generation), default=0)
        for each in self._segments():
            if each.last < needed:
                self._root.delete(self._name(each))

    def _write(self, segment: Segment, data: bytes) -> None:
        """Is fenced as a commit is: a newer writer deletes the staged file before it reads the log."""
        staged = f"staged/{segment.last:012}-{self._token.number}-{uuid.uuid4().hex[:8]}.jsonl"
        with CHECKPOINT.writing(self._root.uri):
            self._root.create(staged, data)
            self._token.require_newest()
            try:
                self._root.publish(staged, self._name(segment))
            except (FileExistsError, FileNotFoundError):
                self._token.require_newest()
                self._root.delete(staged)
                if self._root.read(self._name(segment)) != data:  # or else an earlier try went through
                    raise

    def _chain(self, since: int) -> Iterator[Segment]:
        """The segments that cover the batches from `since` on, up to the first gap."""
        for segment in sorted(self._segments(), key=lambda each: (each.first, -each.last)):
            if segment.first <= since <= segment.last:
                yield segment
                since = segment.last + 1

    def _segments(self) -> list[Segment]:
        matches = filter(None, map(_NAME.fullmatch, self._root.names(self._folder)))
        return [Segment(int(each[1]), int(each[2])) for each in matches]

    def _parse(self, segment: Segment, data: bytes) -> list[Position]:
        try:
            ranges = list(map(Position.model_validate_json, data.splitlines()))
        except ValueError:
            ranges = []
        if [each.batch for each in ranges] not in ([segment.last], list(range(segment.first, segment.last + 1))):
            raise ConfigError(
                f"{self._root.uri}/{self._name(segment)} is damaged. Restore it from a backup. Failing that, delete "
                "it: the next start says whether the job can do without."
            )
        return ranges

    def _name(self, segment: Segment) -> str:
        return f"{self._folder}/{segment.first:012}-{segment.last:012}.jsonl"
