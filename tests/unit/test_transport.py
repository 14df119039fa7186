"""Typed requests and streamed pieces, between a real server and client in this process."""

import math
import subprocess
import sys
from contextlib import closing, contextmanager
from dataclasses import FrozenInstanceError

import numpy as np
import pytest

from streamfit.cluster import transport
from streamfit.cluster.transport import Client, Peer, Server
from streamfit.protocol.errors import Domain, StorageError
from streamfit.protocol.messages import Download, Request, Upload
from streamfit.protocol.schema import Signature, TensorBinding
from streamfit.protocol.splits import Block, Span, SparkPartition, SplitReport, WholeFile
from streamfit.protocol.training import BaselineLoss, StepLoss, TrainingReport
from streamfit.store.layout import Entry
from streamfit.store.manifest import ModelRecord
from streamfit.worker.trainee import BoundModel
from streamfit_connectors.records.contract import Cause, Column, Reject


class Echo(Request[SplitReport | BoundModel | TrainingReport], deadline=30):
    value: object


class Send(Upload, deadline=30):
    pass


class Fetch(Download, deadline=30):
    pass


@contextmanager
def serving(handlers):
    with (
        Server("127.0.0.1", "token", handlers) as server,
        closing(Client(Peer("127.0.0.1", server.port, "token"))) as client,
    ):
        yield client


def test_a_reply_arrives_as_the_type_that_its_request_names_and_nothing_else_does():
    split = SplitReport(("7", 7), spans=[Span(1, 2)], tail=[Block(0, 1, 2)])
    for place in (3, "3", "caf\udce9.csv", SparkPartition(3), WholeFile("file:/a")):
        split.reject(Reject(None, Cause.EMPTY, "\udcff"), place)
    columns = (Column("a", "float32", (2,), fill=(1, 0.5)), Column("b", "bool", fill=True, interval=(0.0, math.inf)))
    signature = Signature(columns, {"a": TensorBinding(0, "float32", (None, 2))}, "dict", {}, None)
    record = ModelRecord(fields={}, fingerprint={}, layout=[Entry(key="a", role="layer", feeds=[["<1>"]])])
    report = TrainingReport(step_losses=[StepLoss(math.nan, 1.0)], baseline=BaselineLoss(math.inf, -math.inf))

    with serving({Echo: lambda request: request.value}) as client:
        for value in (split, BoundModel(signature, record), report):
            assert repr(client.call(Echo(value))) == repr(value)
        with pytest.raises(ValueError, match="validation error"):
            client.call(Echo("text"))
    with pytest.raises(FrozenInstanceError):
        Echo(1).value = 2


def test_pieces_keep_their_bounds_both_ways_and_large_ones_are_cut(monkeypatch):
    monkeypatch.setattr(transport, "PIECE_BYTES", 4)
    held = []

    with serving({Send: lambda _, pieces: held.extend(map(bytes, pieces)), Fetch: lambda _: held}) as client:
        client.upload(Send(), [b"ab", b"", b"cdefg", memoryview(np.array([1], "<i2"))])

        assert held == [b"ab", b"", b"cdef", b"g", b"\1\0"]
        assert list(client.download(Fetch())) == [b"ab", b"", b"cdef", b"", b"g", b"\1\0"]  # a short one ends each


def failing_pieces(*_):
    yield b"start"
    raise StorageError("The disk is full.")


def test_an_upload_that_breaks_off_is_not_taken_for_a_whole_one():
    whole = []

    with serving({Send: lambda _, pieces: whole.append(b"".join(pieces))}) as client:
        with pytest.raises(StorageError):
            client.upload(Send(), failing_pieces())
        client.upload(Send(), [])

    assert whole == [b""]


def test_a_handlers_failure_keeps_its_class_domain_and_transience():
    def fail(*_):
        list(failing_pieces())

    with serving({Echo: fail, Send: fail, Fetch: failing_pieces}) as client:
        for request in (
            lambda: client.call(Echo(None)),
            lambda: client.upload(Send(), [bytes(1 << 20)] * 50),
            lambda: client.read(Fetch()),
        ):
            with pytest.raises(StorageError, match=r"^The disk is full\.$") as raised:
                request()
            assert (raised.value.domain, raised.value.is_transient) == (Domain.STORE, True)


def test_the_supervisor_and_the_tasks_load_no_heavy_library():
    code = "import sys, streamfit.cluster.supervisor, streamfit.ingest.routing; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)

    assert not {"pydantic", "pandas", "tensorflow"} & set(loaded.stdout.split())
