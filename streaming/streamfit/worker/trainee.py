"""One model on one node: which rows make which of its steps, and how its state comes and goes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from streamfit.cluster.ring import Ring
from streamfit.cluster.transport import Handlers
from streamfit.config.code import Code
from streamfit.config.settings import Settings
from streamfit.protocol import training as messages
from streamfit.protocol.arrays import Rows
from streamfit.protocol.errors import ClusterError
from streamfit.protocol.features import Features
from streamfit.protocol.messages import Command, Timeout
from streamfit.protocol.migration import MigrationPlan
from streamfit.protocol.schedule import Schedule
from streamfit.protocol.schema import Fields, LateLabels, Signature
from streamfit.protocol.training import BASE, LoopChoice, Predicted, SplitAssignment, TrainingReport
from streamfit.store.manifest import ModelRecord
from streamfit.worker.row_buffer import RowBuffer
from streamfit.worker.rows import RowQueue, steps_per_run
from streamfit.worker.snapshots import ReceivedFiles, Snapshots

if TYPE_CHECKING:
    from streamfit.worker.server import Runner


class Start(Command[bool], deadline=Timeout.START):
    """Joins the nodes at `addresses`, and builds the model. It carries settings, which `protocol` may not import.

    The reply says whether the builder takes features. If so, the model is built only by `Bind`.
    """

    rank: int
    addresses: list[str]
    builder: Code
    settings: Settings
    model: str = BASE


@dataclass(frozen=True)
class BoundModel:
    """How a node's model is fed, and what it consists of."""

    signature: Signature
    record: ModelRecord
    objective: str = ""
    """Names its losses. Only models that have the same can be compared."""
    widths: dict[str, int] = field(default_factory=dict)
    """For each output that has a loss, the values in one row's prediction."""
    metric_names: tuple[str, ...] = ()


class Bind(Command[BoundModel], deadline=Timeout.START):
    """Fits the model to the source's columns, and creates all its variables."""

    fields: Fields
    features: Features | None = None
    model: str = BASE
    late: LateLabels | None = None


class Load(Command[None], deadline=Timeout.STALL):
    """Replaces the state with that in the files of these parts, or refuses a model that `saved` does not fit."""

    saved: ModelRecord
    parts: Sequence[str]
    model: str = BASE


class Migrate(Command[MigrationPlan], deadline=Timeout.STALL):
    """Gives a model that has not trained what matches of another's state: in those files, or else in `origin`."""

    saved: ModelRecord
    parts: Sequence[str] = ()
    origin: str | None = None
    model: str = BASE


class Learner(Protocol):
    """The arithmetic of one node. `learning.learner.Learner` describes each method."""

    @property
    def progress(self) -> int: ...

    def state(self) -> Mapping[str, np.ndarray]: ...

    def freeze(self, delta: int | None) -> dict[str, dict[str, np.ndarray]]: ...

    def load(self, saved: ModelRecord, arrays: Mapping[str, np.ndarray]) -> None: ...

    def migrate(self, saved: ModelRecord, arrays: Mapping[str, np.ndarray]) -> MigrationPlan: ...

    def begin(self, xla: bool, check_every_step: bool) -> None: ...

    def begin_scoring(self, in_training_mode: bool, /) -> None: ...

    def run(self, columns: Rows, step_plan: np.ndarray, first_step: int, /) -> None: ...

    def finish(self, adds_to_scores: bool, /) -> TrainingReport: ...

    @property
    def predict(self) -> Callable[[Rows], dict[str, np.ndarray]]: ...

    def assess(self, predicted: Mapping[str, Predicted], /) -> TrainingReport: ...

    def choose_loop(self, sample: Rows, timed: bool | None, /) -> LoopChoice: ...


class Trainee(ABC):
    """It needs no TensorFlow: a subclass supplies the model and its learner.

    Each has a ring of its own, so that one which fails can leave it while the others go on.
    """

    def __init__(self, runner: Runner, name: str, buffer: RowBuffer, others: Mapping[str, Trainee]) -> None:
        self.runner = runner
        self.ring = Ring(runner.config.host, runner.config.token)
        self.places: Sequence[int] | None = None
        """Those of its columns among the buffer's, unless they are all its own."""
        self._buffer, self._others = buffer, others
        self._learner: Learner | None = None
        self._snapshots = Snapshots()
        self._files = ReceivedFiles(runner.folder, name)
        self.handlers: Handlers = self._snapshots.handlers() | self._files.handlers()
        self._predictions: list[dict[str, np.ndarray]] = []
        self.handlers[messages.ReadPredictions] = lambda request: [
            each[request.output].tobytes() for each in self._predictions
        ]
        self.commands: Handlers = {
            messages.FindFreePort: lambda _: self.ring.listen(),
            Start: self._start,
            Bind: self._bind,
            messages.WarmStart: lambda command: self.warm_start(self._files.folder / command.file),
            messages.TakeSnapshot: self._take_snapshot,
            Load: lambda command: self.learner.load(command.saved, self._files.tensors(command.parts)),
            Migrate: self._migrate,
            messages.Begin: self._begin,
            messages.BeginScoring: self._begin_scoring,
            messages.ChooseLoop: self._choose_loop,
            messages.Train: self._train,
            messages.Assess: lambda command: self.learner.assess(command.predicted),
            messages.Retire: lambda _: self.retire(),
        }

    @abstractmethod
    def build(self) -> bool:
        """Builds the model of `self.job`, once the node has joined `self.ring`. Returns the reply to `Start`."""

    @abstractmethod
    def bind(self, fields: Fields, features: Features | None, late: LateLabels | None) -> tuple[Learner, BoundModel]:
        """Fits the model to the source's columns, and creates all its variables."""

    @abstractmethod
    def warm_start(self, keras_file: Path) -> MigrationPlan | None:
        """Loads that file's weights into the model. Returns what it took, unless that is all."""

    def pause(self) -> None:  # noqa: B027
        """Puts aside whatever the model keeps in the process's globals, as another's commands are to follow."""

    def resume(self) -> None:  # noqa: B027
        """Undoes `pause`."""

    def retire(self) -> None:
        """Frees the model. Its snapshot stays, as a commit may be reading it."""
        self.ring.close()
        self._learner = None

    @property
    def learner(self) -> Learner:
        assert self._learner is not None
        return self._learner

    def progress(self) -> int:
        return learner.progress if (learner := self._learner) else 0

    def _start(self, command: Start) -> bool:
        self.job = command
        self.ring.join(command.rank, command.addresses)
        return self.build()

    def _bind(self, command: Bind) -> BoundModel:
        self._learner = None
        self._learner, bound = self.bind(command.fields, command.features, command.late)
        self._columns = bound.signature.columns
        return bound

    def _migrate(self, command: Migrate) -> MigrationPlan:
        arrays = self._others[command.origin].learner.state() if command.origin else self._files.tensors(command.parts)
        return self.learner.migrate(command.saved, arrays)

    def _take_snapshot(self, command: messages.TakeSnapshot) -> dict[str, int]:
        self._snapshots.clear()  # first, so that there are never two copies
        return self._snapshots.hold(command.snapshot_id, self.learner.freeze(command.delta))

    def _begin(self, command: messages.Begin) -> None:
        self._rewind()
        self.learner.begin(command.xla, command.check_every_step)

    def _begin_scoring(self, command: messages.BeginScoring) -> None:
        self._rewind()
        self.learner.begin_scoring(command.in_training_mode)

    def _choose_loop(self, command: messages.ChooseLoop) -> LoopChoice:
        rows, sample = RowQueue(self._columns, self.places), self._buffer.sample()
        rows.add(iter(sample))
        return self.learner.choose_loop(rows.take(sum(map(len, sample))), command.timed)

    def _train(self, command: messages.Train) -> TrainingReport | None:
        try:
            return self._run_steps(command)
        except BaseException:
            if self.ring.failure:  # a graph wraps the ring's error in one of its own
                raise ClusterError(self.ring.failure) from None
            if command.is_challenger:
                self.ring.close()  # or its peers would wait for it, and hold up the champion
            raise

    def _run_steps(self, command: messages.Train) -> TrainingReport | None:
        self._predictions, has_new_rows = [], False
        for split in command.splits:
            if split.is_predicted:
                if has_new_rows:
                    self._make_steps(final=False)
                self._predict(split)
            else:
                self._schedule.add(split.rows, split.rotation)
                self._rows.add(self._buffer.rows(split.key, split.task_attempt))
            has_new_rows = not split.is_predicted
        if has_new_rows or command.final:
            self._make_steps(command.final)
        if not command.final:
            return None
        report = self.learner.finish(command.adds_to_scores)
        return replace(report, steps=self._schedule.steps_done - report.dropped_steps)

    def _make_steps(self, final: bool) -> None:
        most = steps_per_run(self._columns, len(self.job.addresses), self.job.settings.model.batch_size)
        while len(step_plan := self._schedule.take(most, final)):
            first = self._schedule.steps_done - len(step_plan)
            self.learner.run(self._rows.take(int(step_plan[:, 1].sum())), step_plan, first)

    def _predict(self, split: SplitAssignment) -> None:
        for batch in self._buffer.rows(split.key, split.task_attempt):
            rows = RowQueue(self._columns, self.places)
            rows.add(iter([batch]))
            self._predictions.append(self.learner.predict(rows.take(len(batch))))

    def _rewind(self) -> None:
        self._schedule = Schedule(self.job.rank, len(self.job.addresses), self.job.settings.model.batch_size)
        self._rows = RowQueue(self._columns, self.places)
