"""`max_reject_fraction` over made-up streams. Every commit is read back from its bytes, as after a restart."""

from contextlib import nullcontext

import numpy as np
import pyarrow as pa
import pytest

from streamfit import InputError
from streamfit.engine.accounts import Outcome
from streamfit.engine.policies import reject_limit
from streamfit.ingest import kafka as messages
from streamfit.ingest import routing
from streamfit.ingest.decoding import DECODED, DecodeRequest
from streamfit.ingest.frames import send_frame
from streamfit.ingest.routing import BatchRouting, RowSender, SplitReport
from streamfit.protocol.ranges import Position
from streamfit.sources.batch import Batch
from streamfit.sources.decoding import Decoding
from streamfit.sources.files.batch import FileBatch
from streamfit.store.manifest import NOTHING, Manifest, ModelRecord, Rows
from streamfit_connectors.filesystems.local import LocalFolder
from streamfit_connectors.records.contract import Cause, Column, Reject
from streamfit_connectors.records.formats import FormatOptions, make_format

MODEL = ModelRecord(fields={}, fingerprint={})


def split(good=0, bad=0, cause=Cause.MISSING_VALUE, position=0):
    seal = SplitReport((), rows=good)
    if bad:
        seal.reject(Reject(position, cause, "no field 'price'", count=bad), "a.json")
    return seal


def whole_file(cause=Cause.UNREADABLE_FILE, count=1):
    return split(bad=count, cause=cause, position=None)


class Stream:
    def __init__(self, head=NOTHING, limit=0.9, in_order=True):
        self.head, self.limit, self.in_order = head, limit, in_order

    def commit(self, *splits):
        outcome = Outcome.of(Batch(Position()), dict(enumerate(splits)), None)
        recent = reject_limit.admit(self.head, outcome, splits, self.in_order, self.limit)
        update = {"recent_rejects": recent, "model": MODEL if outcome.rows else self.head.model}
        self.head = Manifest.from_bytes(self.head.model_copy(update=update).to_bytes(), "here")
        return self

    def accepted(self, batches):
        """How many of these batches of one split are committed."""
        for number, batch in enumerate(batches):
            try:
                self.commit(batch)
            except InputError:
                return number
        return len(batches)


@pytest.mark.parametrize("history", [1, 20, 5_000, 10**9])
@pytest.mark.parametrize("size", [1, 70, 15_000])
def test_a_renamed_field_stops_the_job_within_1000_records_whatever_came_before(history, size):
    stream = Stream().commit(split(good=history))

    lost = size * stream.accepted([split(bad=size)] * 1100)

    assert min(900, 1000 - history) - size <= lost < 1000
    assert len(stream.head.recent_rejects.records.runs) < 60


def test_the_error_names_the_cause_and_both_ways_on_work():
    stream = Stream().commit(split(good=100)).commit(split(bad=899))

    with pytest.raises(InputError, match=r"`max_reject_fraction` \(0.9\).*50 missing_value, as a.json.*'price'"):
        stream.commit(split(bad=50))
    assert Stream(stream.head, limit=1).accepted([split(bad=5000)] * 3) == 3
    assert Stream(stream.head).accepted([split(good=20), split(bad=1)] * 60) == 120


def test_a_change_within_a_batch_is_seen_where_splits_are_in_order_of_arrival():
    batch = [split(good=50_000), split(bad=600), split(bad=600)]

    Stream(in_order=False).commit(split(good=100)).commit(*batch)
    Stream().commit(split(good=100)).commit(*reversed(batch))
    with pytest.raises(InputError, match="1,000 of the last 1,000 records"):
        Stream().commit(split(good=100)).commit(*batch)


class Chief:
    """Stands in for the chief."""

    def __init__(self):
        self.seals = {}

    def put(self, *arguments):
        pass

    def call(self, request):
        self.seals |= {each.key: each for each in request.splits}


def staged_messages(monkeypatch, partitions, transform):
    """The seals of a batch whose partitions hold these values. `transform` is from Arrow batch to Arrow batch."""
    chief, decoder = Chief(), make_format(FormatOptions(format="json"))
    monkeypatch.setattr(routing, "_GATHER_SECONDS", 0)
    monkeypatch.setattr(BatchRouting, "sender", lambda table: nullcontext(RowSender("attempt", [chief], 0)))
    table = BatchRouting("stage", (), (Column("x", "float32"),), 1)
    for number, values in enumerate(partitions):
        fields = {"topic": "t", "partition": number, "key": None, "timestamp": None}
        records = [fields | {"offset": 7 + index, "value": value} for index, value in enumerate(values)]
        batches = pa.Table.from_pylist(records).to_batches(700)
        if transform:
            request = DecodeRequest((Column("x", "float64", loose=True),), routing=table)
            rows = (each.select([0, 1]) for each in messages.for_transform(decoder, request, batches))
            send_frame((transform(each.rename_columns(["x", "_origin"])) for each in rows), table)
        else:
            messages.send_messages(decoder, table, {}, batches)
    return chief.seals


def judge(batch, seals):
    splits, in_order = reject_limit.splits_of(batch, seals)
    reject_limit.admit(Stream().commit(split(good=100)).head, Outcome.of(batch, seals, None), splits, in_order, 0.9)


GOOD, RENAMED = [b'{"x": 1}'], [b'{"renamed": 1}']


@pytest.mark.parametrize("transform", [None, lambda rows: rows], ids=["plain", "transformed"])
@pytest.mark.parametrize("bad", [RENAMED, [b"x=1"]], ids=["renamed", "malformed"])
def test_a_change_within_a_batch_of_messages_is_seen_at_the_ends_of_its_partitions(monkeypatch, transform, bad):
    def send(*partitions):
        judge(Batch(Position()), staged_messages(monkeypatch, partitions, transform))

    send(bad * 1200 + GOOD * 200)
    send(GOOD * 2000, bad * 2000)
    send(GOOD * 100 + bad * 10 + [None] * 2000)
    with pytest.raises(InputError, match="of the last 1,000 records"):
        send(GOOD * 2000 + [*bad, None] * 1000, GOOD * 1000 + bad * 500, GOOD * 3)


def test_rows_without_an_origin_are_not_taken_to_be_older_than_the_rejects(monkeypatch):
    seals = staged_messages(monkeypatch, [[*GOOD, b"x=1"] * 1200], lambda rows: rows.select(["x"]))

    judge(Batch(Position()), seals)


def test_a_change_within_a_batch_of_files_is_seen_under_a_transform(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text("{}")
    decoding = Decoding(make_format(FormatOptions(format="json")))
    batch = FileBatch(Position(), decoding, NOTHING, None, LocalFolder(tmp_path), ["a", "b"])

    def send(good, bad):
        renamed = SplitReport((bad, 0, 0), consumed=2000)
        renamed.reject(Reject(0, Cause.MISSING_VALUE, "x is missing", count=2000), bad)
        decoded = [SplitReport((place, DECODED), consumed=2000) for place in (1, 0)]
        seals = [renamed, SplitReport((good, 0, 1), rows=2000, consumed=2000), *decoded, SplitReport((0, 2))]
        judge(batch, {seal.key: seal for seal in seals})

    send(good=1, bad=0)
    with pytest.raises(InputError, match="1,000 of the last 1,000 records"):
        send(good=0, bad=1)


@pytest.mark.parametrize(("size", "fraction"), [(10, 0.95), (200, 0.95), (5000, 0.99), (200, 0.8)])
def test_a_job_that_has_always_rejected_so_many_goes_on(size, fraction):
    rejected = np.random.default_rng(0).binomial(size, fraction, 500).tolist()

    assert Stream().accepted([split(size - bad, bad) for bad in rejected]) == 500


@pytest.mark.parametrize(("limit", "usual", "now"), [(0, 0, 1), (0.05, 10, 80), (0.9, 600, 950)])
def test_any_limit_holds_once_the_job_has_been_within_it(limit, usual, now):
    stream = Stream(limit=limit).commit(split(1000 - usual, usual))

    assert stream.accepted([split(1000 - usual, usual), split(1000 - now, now)]) == 1


def test_tombstones_and_empty_or_lost_files_neither_stop_a_job_nor_hide_a_change():
    stream = Stream().commit(split(good=100))
    harmless = [split(bad=10**6, cause=Cause.TOMBSTONE), *map(whole_file, [Cause.EMPTY, Cause.LOST_FILE] * 1000)]

    stream.commit(*harmless)
    with pytest.raises(InputError):
        stream.commit(split(bad=2000), *harmless)


def test_a_backlog_of_files_that_are_rejected_whole_is_not_used_up():
    def trained():
        return Stream().commit(split(good=100_000))

    assert trained().accepted([whole_file()] * 50) == 9
    assert Stream().accepted([whole_file()] * 50) == 9
    assert trained().accepted([whole_file(Cause.MISSING_COLUMN, count=50)] * 50) == 18
    assert trained().accepted([whole_file(), whole_file(), split(good=10)] * 20) == 60
    with pytest.raises(InputError, match="files were rejected whole"):
        trained().commit(*[whole_file(Cause.WRONG_FORMAT)] * 50)


@pytest.mark.parametrize(("rejected", "accepted"), [(1000, 0), (10**7, 3)])
def test_a_commit_from_before_the_limit_existed_is_judged_by_its_totals(rejected, accepted):
    rows = Rows(trained=100_000, rejected=rejected)
    head = Manifest(batches=50, rows=rows, causes={"bad_value": rejected}, model=MODEL)

    assert Stream(head).accepted([split(20, 1980)] * 3) == accepted
