"""Keeps the nodes running, and holding the committed model."""

from __future__ import annotations

import logging
import uuid
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from streamfit.cluster.halt import Halt
from streamfit.cluster.nodes import Cluster, Node
from streamfit.cluster.transport import host_and_port
from streamfit.config.code import Code
from streamfit.config.settings import Settings
from streamfit.ingest.routing import BatchRouting
from streamfit.protocol.errors import ConfigError
from streamfit.protocol.messages import PutBlob, TakeBlob
from streamfit.protocol.schema import Fields, Signature
from streamfit.protocol.training import Begin, BeginScoring, Bind, FindFreePort, Load, OpenAttempt, Save, WarmStart
from streamfit.store.fingerprint import differences, require_same_model
from streamfit.store.manifest import Manifest, ModelRecord, Part
from streamfit.store.reader import Store
from streamfit.worker.training import Start
from streamfit_connectors.filesystems.locations import open_folder, split_location
from streamfit_connectors.records.contract import Column

if TYPE_CHECKING:
    from pyspark import SparkContext

log = logging.getLogger("streamfit")
_PROGRAM = "streamfit.worker.keras_training:KerasTraining"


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
        self._holding: dict[str, Part] | None = None
        """The committed parts that the nodes hold; None once they have trained past them."""
        self._initial: dict[str, bytes] | None = None
        """The state to go back to until there is a commit."""
        self._warm_start: bytes | None = None

    @property
    def cluster(self) -> Cluster:
        assert self._cluster is not None
        return self._cluster

    @property
    def live(self) -> int:
        cluster = self._cluster
        return cluster.live if cluster else 0

    def restore(self, head: Manifest, parts: Mapping[str, bytes] | None = None) -> None:
        """Does only what is needed for every node to hold `head`'s model, which is usually nothing."""
        self._warm_start = None if head.model else self._warm_start or self._read_warm_start()
        if self._cluster is None:
            self._start()
        self.cluster.require_alive()
        if head.model and self.model is None:
            self._bind(head.model.fields)
        if head.model and self._holding != head.parts:
            assert self.model is not None
            require_same_model(head.model.fingerprint, self.model.fingerprint, head.model.fields)
            self._load(parts or self._store.parts(head))
            self.model = self.model.model_copy(update={"xla": head.model.xla})
            self._holding = head.parts
        elif self._initial and self._holding is None:
            self._load(self._initial)
            self._holding = {}

    def initialize_model(self, fields: Fields) -> None:
        """Fits a model that has never trained to the source's columns."""
        if self.model is None or self.model.fields != fields:
            self._bind(fields)
            if self._warm_start is not None:
                self.cluster.upload(self.cluster.chief, PutBlob("warm_start"), [self._warm_start])
                self.cluster.command(self.cluster.chief, WarmStart("warm_start"))
            self._initial = self.save()  # the chief's, in case the builder drew numbers of its own
            self._load(self._initial)
            self._holding = {}

    def open_attempt(self, columns: tuple[Column, ...]) -> BatchRouting:
        attempt_id = uuid.uuid4().hex
        self.cluster.everywhere(OpenAttempt(attempt_id))
        nodes = tuple(node.program.peer for node in self.cluster.nodes)
        return BatchRouting(attempt_id, nodes, columns, self._settings.cluster.stall_timeout)

    def begin(self, check_every_step: bool) -> None:
        self._holding = None
        self.cluster.everywhere(Begin(bool(self.xla), check_every_step))

    def begin_scoring(self, in_training_mode: bool) -> None:
        self.cluster.everywhere(BeginScoring(in_training_mode))

    @property
    def xla(self) -> bool | None:
        """None until it has been timed."""
        model = self._settings.model
        if model.xla != "auto" or model.deterministic:
            return model.xla is True
        return self.model.xla if self.model else None

    def snapshot(self, delta: int | None = None) -> Callable[[], dict[str, bytes]]:
        """Has the chief copy its state, or with a number perhaps only the last batch's changes, as that delta.

        Returns a function that fetches the copy. It may be called once, on any thread, while training goes on.
        """
        cluster, prefix = self.cluster, uuid.uuid4().hex
        names = cluster.command(cluster.chief, Save(prefix, delta))
        return lambda: {name: b"".join(cluster.download(cluster.chief, TakeBlob(prefix + name))) for name in names}

    def save(self, delta: int | None = None) -> dict[str, bytes]:
        return self.snapshot(delta)()

    def committed(self, manifest: Manifest) -> None:
        """Is called on the commit's thread, when the nodes may have trained further."""
        if manifest.parts:
            self._initial = None

    def stop(self) -> None:
        cluster, self._cluster = self._cluster, None
        if cluster:
            cluster.stop()
        self.model = self.signature = self._holding = self._initial = None

    def interrupt(self) -> None:
        """Ends the nodes under another thread's batch."""
        if cluster := self._cluster:
            cluster.stop()

    def _start(self) -> None:
        cluster = self._cluster = Cluster.launch(self._context, _PROGRAM, self._settings.cluster, self._halt)
        ports = cluster.everywhere(FindFreePort())
        addresses = [host_and_port(node.host, port) for node, port in zip(cluster.nodes, ports, strict=True)]
        cluster.each(lambda node: cluster.command(node, Start(node.rank, addresses, self._builder, self._settings)))
        for node in cluster.nodes:
            log.debug("Started %s, pid %d, GPUs %s", node, node.pid, ",".join(node.gpus) or "none")

    def _bind(self, fields: Fields) -> None:
        self.model = self._holding = None
        first, *others = self.cluster.everywhere(Bind(fields))
        for other in others:
            if listed := differences(first.fingerprint, other.fingerprint):
                raise ConfigError(f"The builder gives one node another model than the next:{listed}")
        self.signature = first.signature
        if warning := self.signature.warning:
            log.warning("%s", warning)
        self.model = ModelRecord(fields=fields, fingerprint=first.fingerprint)

    def _read_warm_start(self) -> bytes | None:
        """The driver reads it, as the executors may not see the file."""
        if not (location := self._settings.model.warm_start):
            return None
        folder, name = split_location(location)
        try:
            return open_folder(folder, self._context).read(name)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
            raise ConfigError(f"The `warm_start` file {location} cannot be read: {error}") from None

    def _load(self, parts: Mapping[str, bytes]) -> None:
        def load(node: Node) -> None:
            for name, blob in parts.items():
                self.cluster.upload(node, PutBlob(name), [blob])
            self.cluster.command(node, Load(list(parts)))

        self.cluster.each(load)
