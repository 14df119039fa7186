"""Plays the driver's part towards real node processes."""

import multiprocessing
import os
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import safetensors.numpy
from pyspark import cloudpickle

from streamfit.config.code import Pickled, Sources
from streamfit.config.keywords import settings_from_keywords
from streamfit.protocol.schedule import first_row_of
from streamfit.protocol.schema import Signature
from streamfit_connectors.records.arrays import arrow_type

_REPLY_SECONDS = 120


class Nodes:
    def __init__(self, size, folder):
        self.size = size
        self.broken = False
        self._addresses = None
        self._pipes, self._processes = [], []
        environment = os.environ | {
            "TF_CPP_MIN_LOG_LEVEL": "2",
            "CUDA_VISIBLE_DEVICES": "",
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        }
        for _ in range(size):
            ours, theirs = multiprocessing.Pipe()
            command = [sys.executable, "-m", "tests.learning.node", str(folder), str(theirs.fileno())]
            self._processes.append(subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()]))
            self._pipes.append(ours)
            theirs.close()

    @property
    def addresses(self):
        self._addresses = self._addresses or [f"127.0.0.1:{port}" for port in self.everywhere("free_port")]
        return self._addresses

    def everywhere(self, name, **arguments):
        return self.each(name, dict.fromkeys(range(self.size), arguments))

    def each(self, name, arguments_by_rank):
        self.broken = True  # until all have answered
        for rank, arguments in arguments_by_rank.items():
            self._pipes[rank].send((name, arguments))
        replies = []
        for rank in arguments_by_rank:
            assert self._pipes[rank].poll(_REPLY_SECONDS), f"node {rank} hangs in {name}; others said {replies}"
            replies.append(self._pipes[rank].recv())
        errors = [reply for reply in replies if isinstance(reply, Exception)]
        self.broken = 0 < len(errors) < len(replies)
        if errors:
            raise errors[0]
        return replies

    def stop(self):
        for process in self._processes:
            process.kill()
            process.wait()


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
    parts: dict[str, bytes]

    @property
    def weights(self):
        return [array for _, array in sorted(safetensors.numpy.load(self.parts["model"]).items())]

    @property
    def training(self):
        return safetensors.numpy.load(self.parts["training"])


class Job:
    """`sample` is a dictionary of columns, as are the batches."""

    def __init__(self, nodes, builder, sample, **keywords):
        self.nodes = nodes
        self.settings = settings(workers=nodes.size, **keywords)
        self.builder = code(builder)
        self.fields = fields_of(sample)
        common = {"addresses": nodes.addresses, "builder": self.builder, "settings": self.settings}
        nodes.each("start", {rank: {"rank": rank, **common} for rank in range(nodes.size)})
        bound = nodes.everywhere("bind", fields=self.fields)[0]
        self.signature = Signature.from_json(bound["signature"])
        self.fingerprint = bound["fingerprint"]

    def stage(self, data, splits=None):
        """Returns the grants."""
        self.nodes.everywhere("open", stage="stage")
        grants, start, size = [], 0, self.nodes.size
        for index, count in enumerate(splits or [length(data)]):
            rows, rotation = self._arrow(cut(data, start, start + count)), index % size
            shares = (rows.take(np.arange(first_row_of(rank, rotation, size), count, size)) for rank in range(size))
            address = {"stage": "stage", "key": (index,), "attempt": 0}
            self.nodes.each("put_rows", {rank: {"batches": [share], **address} for rank, share in enumerate(shares)})
            grants.append(((index,), 0, count, rotation))
            start += count
        return grants

    def train(self, data, splits=None, xla=False, check_every_step=False):
        """One micro-batch, with a round for each split."""
        grants = self.stage(data, splits)
        self.nodes.everywhere("begin", xla=xla, check_every_step=check_every_step)
        for grant in grants[:-1]:
            self.nodes.everywhere("train", grants=[grant], final=False)
        return self._finish(grants[-1:])

    def score(self, data, rehearsal=False):
        grants = self.stage(data)
        self.nodes.everywhere("begin_scoring", rehearsal=rehearsal)
        return self._finish(grants)

    def _finish(self, grants):
        reports = self.nodes.everywhere("train", grants=grants, final=True)
        losses = np.sum([report.pop("step_losses") for report in reports], 0)
        baselines = [report.pop("baseline") for report in reports]
        assert all(other == reports[0] for other in reports), "the nodes report different outcomes"
        return reports[0] | {"step_losses": losses.tolist(), "baseline": baselines[0]}

    def try_xla(self, data):
        return self.nodes.each("try_xla", {0: {"grant": self.stage(data)[0]}})[0]

    def state(self):
        first, *others = self.nodes.everywhere("save")
        assert all(other == first for other in others), "the nodes hold different states"
        return State(first)

    def delta(self, number):
        return self.nodes.everywhere("save", delta=number)[0]

    def load(self, state):
        self.nodes.everywhere("put_blobs", blobs=state.parts)
        self.nodes.everywhere("load", parts=list(state.parts))

    def ask(self, question):
        """Calls a function with the chief's learner."""
        return self.nodes.each("ask", {0: {"question": cloudpickle.dumps(question)}})[0]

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
