"""A partition's records are cut into splits by their offsets, however Spark batches them."""

from contextlib import ExitStack

import pyarrow as pa
import pytest

from streamfit.cluster.transport import Peer, Server
from streamfit.ingest import kafka
from streamfit.ingest.routing import BatchRouting
from streamfit.protocol.training import AwaitSplits
from streamfit.worker.row_buffer import RowBuffer
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.formats import FormatOptions, make_format

PLACE = kafka.place_of("clicks", 0)
OFFSETS = [*range(103, 120), *range(135, 150)]
BROKEN = 111


def send(folder, batch_rows):
    """Returns the reports, and each of two nodes' ids in the order of training."""
    values = [b"{" if each == BROKEN else b'{"id": %d}' % each for each in OFFSETS]
    messages = pa.table(
        {"topic": ["clicks"] * len(values), "partition": [0] * len(values), "offset": OFFSETS, "value": values}
    )
    buffers = [RowBuffer(folder), RowBuffer(folder)]
    with ExitStack() as stack:
        servers = [stack.enter_context(Server("127.0.0.1", "token", each.handlers())) for each in buffers]
        for buffer in buffers:
            buffer.open("attempt", memory=1 << 20)
        peers = tuple(Peer("127.0.0.1", each.port, "token") for each in servers)
        routing = BatchRouting("attempt", peers, (Column("id", "int64"),), 60)
        decoder = make_format(FormatOptions(format="json"))
        kafka.send_messages(decoder, routing, {PLACE: OFFSETS[0]}, messages.to_batches(batch_rows))
    reports = buffers[0].await_splits(AwaitSplits("attempt", 0, 0)).splits
    pieces = [[piece for each in reports for piece in buffer.rows(each.key, each.attempt)] for buffer in buffers]
    return reports, [pa.Table.from_batches(each)["id"].to_pylist() for each in pieces]


@pytest.mark.parametrize("batch_rows", [3, 10, 100])
def test_splits_follow_the_offsets_and_give_each_node_the_rows_that_one_split_would(tmp_path, monkeypatch, batch_rows):
    (whole,), expected = send(tmp_path, len(OFFSETS))
    monkeypatch.setattr(kafka, "SPLIT_OFFSETS", 10)

    reports, ids = send(tmp_path, batch_rows)

    assert ids == expected
    assert {each.key: each.spans for each in reports} == {
        (PLACE, 0): [(103, 113)],
        (PLACE, 1): [(113, 120)],
        (PLACE, 3): [(135, 143)],
        (PLACE, 4): [(143, 150)],
    }
    assert [reject for each in reports for reject in each.sample] == whole.sample
    assert [reject.position for reject in whole.sample] == [BROKEN]
