"""Drives real nodes with the driver's messages, with no Spark."""

import secrets
from dataclasses import dataclass, replace
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import safetensors.numpy
from pyspark import SparkFiles, cloudpickle

from streamfit.cluster.halt import Halt
from streamfit.cluster.launch import Launch
from streamfit.cluster.nodes import Cluster, Node
from streamfit.cluster.transport import verify
from streamfit.config.code import Pickled, Sources
from streamfit.config.keywords import settings_from_keywords
from streamfit.config.settings import ClusterSettings
from streamfit.engine.split_trainer import combined
from streamfit.engine.transfer import send_files
from streamfit.ingest.routing import RowSender
from streamfit.protocol import training as messages
from streamfit.protocol.errors import StreamfitError
from streamfit.protocol.messages import Command, Download, Timeout
from streamfit.protocol.splits import SplitReport
from streamfit.store.manifest import ModelRecord
from streamfit.worker.trainee import Bind, Load, Start
from streamfit_connectors.records.arrays import arrow_type
from tests.support import arrays_of, weights_in


class Ask(Command[None], deadline=Timeout.STALL):
    """Calls a pickled function with the learner."""

    question: bytes
    key: bytes


class FetchAnswer(Download, deadline=Timeout.STALL):
    """Asks for that function's result, signed."""


class Nodes(Cluster):
    """Started from this process, as a barrier task would start them."""

    def __init__(self, size, folder, program="tests.learning.node:Reusable"):
        token, limits = secrets.token_urlsafe(), ClusterSettings(start_timeout=120, stall_timeout=120)
        launch = Launch(program, token, None, limits.start_timeout, threads=1, executor_cores=1)
        with patch.object(SparkFiles, "getRootDirectory", lambda: str(folder)):
            launched = [launch.here("127.0.0.1", [], size) for _ in range(size)]
        super().__init__([Node(rank, each, token, limits) for rank, each in enumerate(launched)], Halt())
        self.size = size
        self.broken = False
        self.start_programs(limits.start_timeout)

    def start(self, builder, **keywords):
        addresses = [f"127.0.0.1:{port}" for port in self.everywhere(messages.FindFreePort())]
        start = Start(0, addresses, code(builder), settings(workers=self.size, **keywords))
        self.each(lambda node: self.command(node, replace(start, rank=node.rank)))

    def restart(self):
        """Becomes its own successor, so that the fixtures go on sharing it."""
        vars(self).update(vars(self.successor()), broken=False)
        self.start_programs(120)

    def each(self, action):
        """A failure on every node leaves them fit for the next test. On only some, the rest may wait for ever."""
        failed = []

        def noting(node):
            try:
                return action(node)
            except StreamfitError as error:
                failed.append(error)
                raise

        was_broken, self.broken = self.broken, True
        try:
            return super().each(noting)
        except StreamfitError:
            was_broken |= len(failed) < self.size or any(each.domain == "cluster" for each in failed)
            raise
        finally:
            self.broken = was_broken


def code(builder):
    return Pickled(Sources(), cloudpickle.dumps(builder))


def settings(**keywords):
    return settings_from_keywords({"checkpoint": "unused", "label": "y", "batch_size": 8} | keywords)


def fields_of(data):
    """As a format would report the columns."""
    kinds = {"f": "float64", "i": "int64", "U": "string", "O": "float64[2]"}  # objects are lists of any length
    return {
        name: kinds[values.dtype.kind] + (str(list(values.shape[1:])) if values.ndim > 1 else "")
        for name, values in data.items()
    }


def cut(data, start, stop):
    return {name: values[start:stop] for name, values in data.items()}


def length(data):
    return len(next(iter(data.values())))


@dataclass
class State:
    record: ModelRecord
    parts: dict[str, bytes]

    @property
    def weights(self):
        return weights_in(self.record, arrays_of(self.parts))

    @property
    def training(self):
        return safetensors.numpy.load(self.parts["training"])


class Job:
    """`sample` is a dictionary of columns, as are the batches. `chosen` are the features, if the builder takes any."""

    def __init__(self, nodes, builder, sample, chosen=None, **keywords):
        self.nodes = nodes
        self.settings = settings(workers=nodes.size, **keywords)
        self.builder = code(builder)
        self.fields = fields_of(sample)
        nodes.start(builder, **keywords)
        bound = nodes.everywhere(Bind(self.fields, chosen))[0]
        self.signature, self.record = bound.signature, bound.record

    def send(self, data, splits=None):
        """Returns the splits' assignments."""
        self.nodes.everywhere(messages.OpenAttempt("attempt"))
        sender = RowSender("attempt", [node.program for node in self.nodes.nodes], 0)
        assignments, start = [], 0
        for index, count in enumerate(splits or [length(data)]):
            split = SplitReport((index,), rotation=index % self.nodes.size)
            sender.send(split, self._arrow(cut(data, start, start + count)))
            assignments.append(messages.SplitAssignment(split.key, split.attempt, split.rows, split.rotation))
            start += count
        sender.flush()
        return assignments

    def train(self, data, splits=None, xla=False, check_every_step=False):
        """One micro-batch, with a command for each split."""
        assignments = self.send(data, splits)
        self.nodes.everywhere(messages.Begin(xla, check_every_step))
        for assignment in assignments[:-1]:
            self.nodes.everywhere(messages.Train([assignment], final=False))
        return self._finish(assignments[-1:])

    def score(self, data, rehearsal=False):
        assignments = self.send(data)
        self.nodes.everywhere(messages.BeginScoring(rehearsal))
        return self._finish(assignments)

    def _finish(self, assignments):
        reports = self.nodes.everywhere(messages.Train(assignments, final=True))
        first, *others = (replace(each, step_losses=[], baseline=None) for each in reports)
        assert all(other == first for other in others), "the nodes report different outcomes"
        return combined(reports)

    def choose_loop(self, data, timed=None):
        self.send(data)
        return self.nodes.command(self.nodes.chief, messages.ChooseLoop(timed))

    def state(self):
        first, *others = self.nodes.each(self._parts)
        assert all(other == first for other in others), "the nodes hold different states"
        return State(self.record, first)

    def delta(self, number):
        return self._parts(self.nodes.chief, number)

    def _parts(self, node, delta=None):
        sizes = self.nodes.command(node, messages.TakeSnapshot("", delta))
        return {name: node.program.read(messages.ReadSnapshot("", name, 0, size)) for name, size in sizes.items()}

    def load(self, state):
        send_files(self.nodes, {name: [data] for name, data in state.parts.items()}, self.nodes.nodes)
        self.nodes.everywhere(Load(state.record, list(state.parts)))

    def warm_start(self, keras_file):
        send_files(self.nodes, {"file.keras": [keras_file]}, self.nodes.nodes)
        self.nodes.everywhere(messages.WarmStart("file.keras"))

    def ask(self, question):
        """Calls a function with the chief's learner."""
        key = secrets.token_bytes(32)
        self.nodes.command(self.nodes.chief, Ask(cloudpickle.dumps(question), key))
        return verify(self.nodes.chief.program.read(FetchAnswer()), key)

    def _arrow(self, data):
        arrays = {}
        for column in self.signature.columns:
            if column.ragged:
                arrays[column.name] = pa.array(data[column.name].tolist(), arrow_type(column))
                continue
            values = np.stack([data[part] for part in column.parts], 1) if column.parts else data[column.name]
            flat = pa.array(values.ravel().astype(str if column.dtype == "string" else column.dtype))
            arrays[column.name] = pa.FixedSizeListArray.from_arrays(flat, column.size) if column.shape else flat
        return pa.record_batch(arrays)
