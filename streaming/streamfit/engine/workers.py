"""Keeps the nodes running, and holding the committed model."""

from __future__ import annotations

import logging
import uuid
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from streamfit.cluster.halt import Halt
from streamfit.cluster.nodes import Cluster
from streamfit.cluster.transport import host_and_port
from streamfit.config.code import Code
from streamfit.config.settings import Settings
from streamfit.engine.transfer import ChiefSnapshot, send_files
from streamfit.features.choosing import kept
from streamfit.ingest.routing import BatchRouting
from streamfit.protocol.errors import ClusterError, ConfigError
from streamfit.protocol.features import Features
from streamfit.protocol.schema import Fields, Signature
from streamfit.protocol.training import (
    Begin,
    BeginScoring,
    ChooseLoop,
    DeleteFiles,
    FindFreePort,
    LoopChoice,
    OpenAttempt,
    WarmStart,
)
from streamfit.store.deltas import KINDS, next_delta
from streamfit.store.manifest import NOTHING, Manifest, ModelRecord
from streamfit.store.matching import match
from streamfit.store.reader import Store
from streamfit.worker.training import Bind, Load, Start
from streamfit_connectors.filesystems.locations import open_folder, split_location
from streamfit_connectors.records.contract import Column

if TYPE_CHECKING:
    from pyspark import SparkContext

log = logging.getLogger("streamfit")
_PROGRAM = "streamfit.worker.keras_training:KerasTraining"
_WARM_START = "warm_start.keras"
_FORK_SECONDS = 15.0
"""How long a restart in place may take to kill the programs and fork others."""


class Workers:
    """The training nodes, and what the driver knows of the state that they hold."""

    def __init__(self, context: SparkContext, builder: Code, settings: Settings, store: Store, halt: Halt) -> None:
        self._context = context
        self._builder = builder
        self._settings = settings
        self._store = store
        self._halt = halt
        self._cluster: Cluster | None = None
        self.model: ModelRecord | None = None
        self.signature: Signature | None = None
        self.takes_features = False
        self._loop: LoopChoice | None = None
        self._base: Manifest | ChiefSnapshot | None = None
        """The state that the nodes last loaded or froze, to which a delta would be added."""
        self._has_trained = False
        """Whether they have left that state."""
        self._initial: ModelRecord | None = None
        """Until there is a commit, each node keeps this model's initial state as files, to go back to."""

    @property
    def cluster(self) -> Cluster:
        assert self._cluster is not None
        return self._cluster

    @property
    def live(self) -> int:
        cluster = self._cluster
        return cluster.live if cluster else 0

    def require_warm_start(self, head: Manifest) -> None:
        """Refuses a `warm_start` file that will be needed and cannot be read. It starts no node."""
        if not head.model:
            next(self._read_warm_start(), None)

    def restore(self, head: Manifest) -> None:
        """Does only what is needed for every node to hold `head`'s model, which is usually nothing."""
        if self._cluster is None:
            self._cluster = Cluster.launch(self._context, _PROGRAM, self._settings.cluster, self._halt)
            self.cluster.start_programs(self._settings.cluster.start_timeout)
            self._build()
        self.cluster.require_alive()
        if not self._has_trained and self._is_based_on(head):
            return
        if head.model:
            features = kept(head.model.features, self._settings) if self.takes_features else None
            self.model = model = self.model or self._bind(head.model.fields, features)
            self._base = self._initial = None
            send_files(self.cluster, self._store.parts(head), self.cluster.nodes)
            self._load(head.model, head)
            self._delete_files()
            # Formats 1 and 2 hold the outcome of a trial with one step in each XLA call.
            self.model = model.model_copy(update={"xla": head.model.xla if head.model.layout else None})
        elif self._initial:
            self._load(self._initial, NOTHING)

    def initialize_model(self, fields: Fields, features: Features | None = None) -> None:
        """Fits a model that has never trained to the source's columns."""
        wanted = (fields, None if features is None else features.to_json())
        if self.model is None or (self.model.fields, self.model.features) != wanted:
            cluster, model = self.cluster, self._bind(fields, features)
            if self._settings.model.warm_start:
                send_files(cluster, {_WARM_START: self._read_warm_start()}, [cluster.chief])
                cluster.command(cluster.chief, WarmStart(_WARM_START))
                self._delete_files()
            snapshot = ChiefSnapshot(cluster, model, None)  # the chief's, in case the builder drew numbers of its own
            send_files(cluster, snapshot.contents(), cluster.nodes)
            snapshot.release()
            self._load(model, NOTHING)
            self.model = self._initial = model

    def open_attempt(self, columns: tuple[Column, ...]) -> BatchRouting:
        attempt_id = uuid.uuid4().hex
        self.cluster.everywhere(OpenAttempt(attempt_id))
        nodes = tuple(node.program.peer for node in self.cluster.nodes)
        return BatchRouting(attempt_id, nodes, columns, self._settings.cluster.stall_timeout)

    def begin(self, check_every_step: bool, rank_with_rows: int) -> None:
        if self._loop is None:
            self._loop = self.choose_loop(rank_with_rows)
            if self._settings.model.xla is not False:
                log.info("Training %s.", self._loop)
        self._has_trained = True
        self.cluster.everywhere(Begin(self._loop.xla, check_every_step))

    def begin_scoring(self, in_training_mode: bool) -> None:
        self.cluster.everywhere(BeginScoring(in_training_mode))

    def choose_loop(self, rank_with_rows: int = 0) -> LoopChoice:
        """Finds out whether to train with XLA. Only a timed trial's outcome is kept, as it alone might not repeat."""
        assert self.model is not None
        if self._settings.model.xla is False:
            return LoopChoice(False, "`xla` is false")
        choice = self.cluster.command(self.cluster.nodes[rank_with_rows], ChooseLoop(self.model.xla))
        if choice.is_timed:
            self.model = self.model.model_copy(update={"xla": choice.xla})
        return choice

    def snapshot(self, head: Manifest) -> ChiefSnapshot:
        """Has the chief freeze its state for the commit that follows `head`. It replaces any earlier snapshot."""
        assert self.model is not None
        if head.parts and self._initial:
            self._delete_files()
        delta = next_delta(head.parts) if self._is_based_on(head) else None
        self._base = None
        self._base, self._has_trained = ChiefSnapshot(self.cluster, self.model, delta), False
        return self._base

    def restart(self, in_place: bool) -> None:
        """Gives every node a new program if it may and can. Otherwise it ends them, and `restore` launches others."""
        if in_place and self._cluster and (successor := self._cluster.successor()):
            self._change_to(successor)
            try:
                successor.start_programs(min(_FORK_SECONDS, self._settings.cluster.start_timeout))
            except ClusterError as error:
                log.info("The nodes cannot be restarted in place, so new ones are launched. %s", error)
            else:
                self._build()
                return
        self.stop()

    def stop(self) -> None:
        self.interrupt()
        self._change_to(None)

    def interrupt(self) -> None:
        """Ends the nodes under another thread's batch."""
        if cluster := self._cluster:
            cluster.stop()

    def _change_to(self, cluster: Cluster | None) -> None:
        self._cluster = cluster
        self.model = self.signature = self._base = self._initial = None

    def _build(self) -> None:
        cluster = self.cluster
        ports = cluster.everywhere(FindFreePort())
        addresses = [host_and_port(node.host, port) for node, port in zip(cluster.nodes, ports, strict=True)]
        start = Start(0, addresses, self._builder, self._settings)
        self.takes_features = any(cluster.each(lambda node: cluster.command(node, replace(start, rank=node.rank))))
        for node in cluster.nodes:
            log.debug("Started %s, pid %d, GPUs %s", node, node.pid, ",".join(node.gpus) or "none")

    def _is_based_on(self, head: Manifest) -> bool:
        return self._base is not None and self._base.parts == head.parts

    def _bind(self, fields: Fields, features: Features | None) -> ModelRecord:
        self.model = self._loop = self._base = self._initial = None
        first, *others = self.cluster.everywhere(Bind(fields, features))
        for other in others:
            try:
                match(first.record, other.record)
            except ConfigError as error:
                listed = "".join(f"\n{line}" for line in str(error).splitlines() if line.startswith(" "))
                raise ConfigError(f"The builder gives one node another model than the next:{listed}") from None
        self.signature = first.signature
        if warning := self.signature.warning:
            log.warning("%s", warning)
        return first.record

    def _read_warm_start(self) -> Iterator[bytes]:
        """Yields the `warm_start` file, if any. The driver reads it, as the executors may not see it."""
        if location := self._settings.model.warm_start:
            folder, name = split_location(location)
            try:
                yield from open_folder(folder, self._context).pieces(name)
            except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
                raise ConfigError(f"The `warm_start` file {location} cannot be read: {error}") from None

    def _load(self, saved: ModelRecord, commit: Manifest) -> None:
        self._base = None
        self.cluster.everywhere(Load(saved, list(commit.parts or KINDS)))
        self._base, self._has_trained = commit, False

    def _delete_files(self) -> None:
        self._initial = None
        self.cluster.each(lambda node: self.cluster.ask(node, DeleteFiles()))
