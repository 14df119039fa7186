import pytest
from kafka import codec
from kafka.record.memory_records import MemoryRecordsBuilder

from streamfit_connectors.kafka.backlog import Backlog

GZIP = 1


def five_records(magic=2, compression=0):
    """At offsets 0 to 4, with timestamps 1000 to 1004."""
    builder = MemoryRecordsBuilder(magic, compression, batch_size=1 << 20)
    for number in range(5):
        builder.append(1000 + number, None, bytes(100), headers=[])
    builder.close()
    return bytes(builder.buffer())


@pytest.mark.parametrize("form", [{}, {"compression": GZIP}, {"magic": 1}])
def test_a_position_inside_a_batch_counts_from_its_own_record(form):
    backlog = Backlog(position=3, end=5)
    assert backlog.read(five_records(**form), [])
    assert (backlog.records, backlog.oldest_ms, backlog.undecided) == (2, 1003, False)


def test_without_the_codec_the_batchs_first_timestamp_stands_in(monkeypatch):
    data = five_records(compression=GZIP)
    monkeypatch.setattr(codec, "has_gzip", lambda: False)
    backlog = Backlog(position=3, end=5)
    backlog.read(data, [])
    assert (backlog.records, backlog.oldest_ms) == (2, 1000)


def test_offsets_beyond_the_fetch_count_as_records():
    backlog = Backlog(position=0, end=1000)
    backlog.read(five_records(), [])
    assert (backlog.readable, backlog.records) == (5, 1000)


def test_a_batch_cut_short_decides_nothing():
    backlog = Backlog(position=0, end=5)
    assert not backlog.read(five_records()[:-1], [])
    assert backlog.undecided
