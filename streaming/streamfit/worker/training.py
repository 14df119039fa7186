"""The node program that trains: each public method is a command from the driver."""

from __future__ import annotations

import socket
import tempfile
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from streamfit.config.code import Code
from streamfit.config.settings import Settings
from streamfit.learning import state
from streamfit.learning.binding import bind
from streamfit.learning.collectives import Group
from streamfit.learning.learner import Learner
from streamfit.learning.models import build_model, refuse_own_step
from streamfit.learning.roles import column_roles
from streamfit.learning.warm_start import load_weights
from streamfit.protocol.schedule import Schedule
from streamfit.protocol.schema import Fields, Signature, from_fields
from streamfit.worker.row_buffer import Key
from streamfit.worker.rows import RowQueue

if TYPE_CHECKING:
    from streamfit.worker.server import Runner

SplitAssignment = tuple[Key, int, int, int]
"""A sealed split's key, attempt, rows and rotation."""

_RUN_BYTES = 16 << 20
_STRING_BYTES = 64
_PASSING = (
    MemoryError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.ResourceExhaustedError,
    tf.errors.UnavailableError,
)


class Training:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._learner: Learner | None = None
        tempfile.tempdir = str(runner.folder)  # AutoGraph removes its files only at an exit that is not a kill
        tf.config.threading.set_intra_op_parallelism_threads(runner.orders.threads)
        tf.config.threading.set_inter_op_parallelism_threads(runner.orders.threads)
        for gpu in tf.config.list_physical_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)

    @property
    def learner(self) -> Learner:
        assert self._learner is not None
        return self._learner

    def progress(self) -> int:
        """Called from another thread."""
        return self._learner.progress if self._learner else 0

    def is_transient(self, error: BaseException) -> bool:
        """Whether the cluster is at fault, rather than the model."""
        from_peer = isinstance(error, tf.errors.OpError) and "Collective ops is aborted" in error.message
        return from_peer or isinstance(error, _PASSING)

    def free_port(self) -> int:
        with socket.create_server(("", 0)) as server:
            return server.getsockname()[1]

    def start(self, rank: int, addresses: list[str], builder: Code, settings: Settings) -> None:
        self._settings = settings
        self._group = Group(rank, addresses)  # before any other use of TensorFlow
        if settings.model.deterministic:
            tf.config.experimental.enable_op_determinism()
        self._builder = builder.load(self._runner.folder)
        self._model = self._build()
        refuse_own_step(self._model, self._group.size, settings.cluster.sync_every)

    def bind(self, fields: Fields) -> dict[str, Any]:
        """Fits the model to the source's columns, and creates all its variables."""
        settings = self._settings
        self._learner = None
        self._model, self._signature = bind(self._model, self._build, from_fields(fields), settings.model)
        self._learner = Learner(self._model, self._signature, settings.model, self._group, settings.cluster.sync_every)
        fingerprint = state.fingerprint(self._model) | column_roles(self._model, self._signature)
        return {"signature": self._signature.to_json(), "fingerprint": fingerprint}

    def save(self, delta: int | None = None) -> list[str]:
        parts = self.learner.save(delta)
        self._runner.blobs.update(parts)
        return list(parts)

    def load(self, parts: list[str]) -> None:
        self.learner.load({name: self._runner.blobs.pop(name) for name in parts})

    def warm_start(self) -> None:
        load_weights(self._model, self._runner.blobs.pop("warm_start"), self._runner.folder)

    def open(self, stage: str) -> None:
        self._runner.staging.open(stage, self._settings.cluster.staging_memory)

    def begin(self, xla: bool, check_every_step: bool) -> None:
        """Starts on the open stage's rows, or starts on them again."""
        self._rewind()
        self.learner.begin(xla, check_every_step)

    def begin_scoring(self, rehearsal: bool) -> None:
        """The same, but `train` will only score them: in training mode for a rehearsal, or else for inference."""
        self._rewind()
        self.learner.begin_scoring(rehearsal)

    def try_xla(self, grant: SplitAssignment) -> bool:
        rows = RowQueue(self._signature.columns)
        rows.add(self._runner.staging.rows(*grant[:2]))
        return self.learner.xla_is_faster(rows.take(1))

    def train(self, grants: Sequence[SplitAssignment], final: bool) -> dict[str, Any] | None:
        """Makes every step that the splits granted so far allow."""
        for key, attempt, rows, rotation in grants:
            self._schedule.add(rows, rotation)
            self._rows.add(self._runner.staging.rows(key, attempt))
        most = self._steps_per_run(self._signature)
        while len(table := self._schedule.take(most, final)):
            first = self._schedule.steps_done - len(table)
            self.learner.run(self._rows.take(int(table[:, 1].sum())), table, first)
        if not final:
            return None
        report = self.learner.finish()
        return report | {"steps": self._schedule.steps_done - report["dropped_steps"]}

    def _rewind(self) -> None:
        self._schedule = Schedule(self._group.rank, self._group.size, self._settings.model.batch_size)
        self._rows = RowQueue(self._signature.columns)

    def _build(self) -> Any:
        return build_model(self._builder, self._settings.model.seed)

    def _steps_per_run(self, signature: Signature) -> int:
        row = sum(each.size * (_STRING_BYTES if each.dtype == "string" else 4) for each in signature.columns)
        return max(_RUN_BYTES * self._group.size // (row * self._settings.model.batch_size), 1)
