"""One of the job's models on the nodes, and what the driver knows of the state that they hold."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from streamfit.cluster.nodes import Cluster, Node
from streamfit.cluster.transport import host_and_port
from streamfit.config.lineup import ModelSpec
from streamfit.engine.transfer import ChiefSnapshot, send_files
from streamfit.features.choosing import kept, unused_inputs
from streamfit.protocol.errors import ClusterError, ConfigError, InputError, StreamfitError
from streamfit.protocol.features import Features
from streamfit.protocol.migration import MigrationPlan
from streamfit.protocol.schema import Fields, LateLabels, Signature
from streamfit.protocol.training import (
    BASE,
    Assess,
    Begin,
    BeginScoring,
    ChooseLoop,
    DeleteFiles,
    FindFreePort,
    LoopChoice,
    Predicted,
    ReadPredictions,
    Retire,
    Train,
    TrainingReport,
    WarmStart,
)
from streamfit.store.deltas import KINDS, next_delta
from streamfit.store.fingerprint import MIGRATE
from streamfit.store.manifest import NOTHING, ModelAccount, ModelRecord
from streamfit.store.matching import match
from streamfit.worker.trainee import Bind, Load, Migrate, Start
from streamfit_connectors.records.contract import Column

log = logging.getLogger("streamfit")

_WARM_START = "warm_start.keras"

Parts = Mapping[str, Iterator[bytes]]


class HeldModel:
    """Making one builds the model on every node. It lasts no longer than the nodes' programs."""

    def __init__(self, cluster: Cluster, spec: ModelSpec, late: LateLabels | None = None) -> None:
        self.name, self.spec, self._late = spec.name, spec, late
        self._cluster, self._settings = cluster, spec.settings
        self.record: ModelRecord | None = None
        """None until the nodes hold a state for it."""
        self.signature: Signature | None = None
        self.objective = ""
        self.widths: dict[str, int] = {}
        self.metric_names: tuple[str, ...] = ()
        self.bound: ModelRecord | None = None
        self._loop: LoopChoice | None = None
        self._base: ModelAccount | ChiefSnapshot | None = None
        """The state that the nodes last loaded or froze, to which a delta would be added."""
        self._has_trained = False
        """Whether they have left that state."""
        self._has_initial_files = False
        """Until there is a commit, each node keeps the initial state as files, to go back to."""
        ports = cluster.everywhere(FindFreePort(self.name))
        addresses = [host_and_port(node.host, port) for node, port in zip(cluster.nodes, ports, strict=True)]
        start = Start(0, addresses, spec.builder, spec.settings, self.name)
        self.takes_features = any(cluster.each(lambda node: cluster.command(node, replace(start, rank=node.rank))))

    @property
    def columns(self) -> tuple[Column, ...]:
        assert self.signature is not None
        return self.signature.columns

    def restore(self, account: ModelAccount, read: Callable[[], Parts]) -> None:
        """Does only what is needed for every node to hold that state, which is usually nothing."""
        if not self._has_trained and self._is_based_on(account):
            return
        if saved := account.model:
            record = self.bound or self._bind_as_before(saved)
            self._base, self._has_initial_files = None, False
            send_files(self._cluster, read(), self._cluster.nodes, self.name)
            self._load(saved, account)
            self._delete_files()
            # Formats 1 and 2 hold the outcome of a trial with one step in each XLA call.
            self.record = record.model_copy(update={"xla": saved.xla if saved.layout else None})
        elif self.record and self._has_initial_files:
            self._load(self.record, NOTHING)

    def bind(self, fields: Fields, features: Features | None) -> ModelRecord:
        """Fits the model to these columns. Its state is then the builder's, and may differ between the nodes."""
        self.record = self.bound = self._loop = self._base = None
        self._has_initial_files = False
        first, *others = self._cluster.everywhere(Bind(fields, features, self.name, self._late))
        for other in others:
            try:
                match(first.record, other.record)
            except ConfigError as error:
                listed = "".join(f"\n{line}" for line in str(error).splitlines() if line.startswith(" "))
                raise ConfigError(f"The builder gives one node another model than the next:{listed}") from None
        self.bound, self.signature, self.objective = first.record, first.signature, first.objective
        self.widths, self.metric_names = first.widths, first.metric_names
        if warning := self.signature.warning:
            log.warning("%s", warning)
        return first.record

    def warm_start(self, keras_file: Iterator[bytes]) -> MigrationPlan | None:
        """Like `migrate`, it changes the chief's copy, after `bind` and before `share`."""
        send_files(self._cluster, {_WARM_START: keras_file}, [self._cluster.chief], self.name)
        plan = self._cluster.command(self._cluster.chief, WarmStart(_WARM_START, self.name))
        self._delete_files()
        return plan

    def migrate(self, saved: ModelRecord, origin: Parts | HeldModel) -> MigrationPlan:
        """Takes what matches of a commit's parts, or of a model that the nodes hold."""
        chief = self._cluster.chief
        if isinstance(origin, HeldModel):
            return self._cluster.command(chief, Migrate(saved, origin=origin.name, model=self.name))
        send_files(self._cluster, origin, [chief], self.name)
        plan = self._cluster.command(chief, Migrate(saved, list(origin), model=self.name))
        self._delete_files()
        return plan

    def share(self) -> None:
        """Gives every node the chief's state, as the builder too may have drawn numbers of its own."""
        assert self.bound is not None
        snapshot = ChiefSnapshot(self._cluster, self.name, self.bound, None)
        send_files(self._cluster, snapshot.contents(), self._cluster.nodes, self.name)
        snapshot.release()
        self._load(self.bound, NOTHING)
        self.record, self._has_initial_files = self.bound, True

    def begin(self, check_every_step: bool, rank_with_rows: int) -> None:
        if self._loop is None:
            self._loop = self.choose_loop(rank_with_rows)
            if self._settings.model.xla is not False:
                log.info("%s %s.", "Training" if self.name == BASE else f"For {self.name}, training", self._loop)
        self._has_trained = True
        self._cluster.everywhere(Begin(self._loop.xla, check_every_step, self.name))

    def begin_scoring(self, in_training_mode: bool) -> None:
        self._cluster.everywhere(BeginScoring(in_training_mode, self.name))

    def train(self, command: Train) -> list[TrainingReport | None]:
        """A challenger's failure is raised only when every node has come out of the command."""
        if not command.is_challenger:
            return self._cluster.everywhere(command)
        failures: list[StreamfitError] = []

        def run(node: Node) -> TrainingReport | None:
            try:
                return self._cluster.command(node, command)
            except StreamfitError as error:
                failures.append(error)
                return None

        reports = self._cluster.each(run)
        if failures:
            raise min(failures, key=lambda error: type(error) is ClusterError)
        return reports

    def predictions(self, output: str) -> list[np.ndarray]:
        """Each node's, from the last `train`."""
        request = ReadPredictions(output, self.name)
        found = self._cluster.each(lambda node: b"".join(self._cluster.download(node, request)))
        return [np.frombuffer(each, np.float32).reshape(-1, self.widths[output]) for each in found]

    def assess(self, predicted: Mapping[str, Predicted]) -> TrainingReport:
        self._has_trained = True  # the scores are part of its state
        return self._cluster.command(self._cluster.chief, Assess(predicted, self.name))

    def choose_loop(self, rank_with_rows: int = 0) -> LoopChoice:
        """Finds out whether to train with XLA. Only a timed trial's outcome is kept, as it alone might not repeat."""
        assert self.record is not None
        if self._settings.model.xla is False:
            return LoopChoice(False, "`xla` is false")
        choice = self._cluster.command(self._cluster.nodes[rank_with_rows], ChooseLoop(self.record.xla, self.name))
        if choice.is_timed:
            self.record = self.record.model_copy(update={"xla": choice.xla})
        return choice

    def snapshot(self, account: ModelAccount) -> ChiefSnapshot:
        """Has the chief freeze its state for the commit that follows `account`. It replaces any earlier snapshot."""
        record = self.record or self.bound
        assert record is not None
        if account.parts and self._has_initial_files:
            self._delete_files()
        delta = next_delta(account.parts) if account.parts and self._is_based_on(account) else None
        self._base = None
        self._base, self._has_trained = ChiefSnapshot(self._cluster, self.name, record, delta), False
        return self._base

    def retire(self) -> None:
        self._cluster.everywhere(Retire(self.name))
        self._delete_files()

    def _bind_as_before(self, saved: ModelRecord) -> ModelRecord:
        features = kept(saved.features, self._settings) if self.takes_features else None
        if features is not None and (unused := unused_inputs(features, self._settings)):
            log.warning("`inputs` names %s, which the model does not read. `streamfit migrate` adds features.", unused)
        try:
            return self.bind(saved.fields, features)
        except (ConfigError, InputError) as error:
            raise type(error)(f"{error}\nIf the model or its columns have changed: {MIGRATE}") from None

    def _is_based_on(self, account: ModelAccount) -> bool:
        return self._base is not None and self._base.parts == account.parts

    def _load(self, saved: ModelRecord, account: ModelAccount) -> None:
        self._base = None
        self._cluster.everywhere(Load(saved, list(account.parts or KINDS), self.name))
        self._base, self._has_trained = account, False

    def _delete_files(self) -> None:
        self._has_initial_files = False
        self._cluster.each(lambda node: self._cluster.ask(node, DeleteFiles(self.name)))
