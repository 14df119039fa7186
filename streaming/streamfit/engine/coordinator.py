"""Trains on a stage's splits in their order, while Spark is still reading the later ones."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from streamfit.cluster.halt import Halted
from streamfit.engine.workers import Workers
from streamfit.ingest.routing import BatchRouting, Key, SplitReport

_POLL_SECONDS = 0.5
Purpose = Literal["train", "rehearse", "score", "count"]


class TrainingCoordinator(threading.Thread):
    """Has a thread of its own, as Spark's job must run on the thread that Spark gave the batch to."""

    def __init__(self, workers: Workers, table: BatchRouting, order: Iterator[Key], purpose: Purpose) -> None:
        super().__init__(name="streamfit-rounds", daemon=True)
        self.seals: dict[Key, SplitReport] = {}
        self.report: dict[str, Any] | None = None
        """None if the batch had no row to train."""
        self.failure: BaseException | None = None
        self.staging_seconds = self.training_seconds = 0.0
        self._workers = workers
        self._cluster = workers.cluster
        self._stage = table.stage
        self._order = order
        self._next = next(order, None)
        self._purpose = purpose
        self._granted: dict[Key, tuple[Key, int, int, int]] = {}
        self._begun = False
        self._abandoned = False

    def run(self) -> None:
        try:
            while not self._collect():
                self._train(self._ready(), final=False)
            rest = sorted((key for key in self.seals if key not in self._granted), key=_sortable)
            self._train(rest, final=True)
        except BaseException as error:
            self.failure = error

    def finish(self) -> None:
        """Called when every task has succeeded, so every seal has reached the chief."""
        if not self.failure:
            try:
                self._cluster.poll(
                    self._cluster.chief, "close", {"stage": self._stage}, lambda _: True, "stall_timeout"
                )
            except BaseException:
                self.abandon()
                raise
        self.join()
        if self.failure:
            raise self.failure

    def abandon(self) -> None:
        self._abandoned = True

    def train_all(self, check_every_step: bool = False) -> None:
        """After `finish`. The rows are still staged, so Spark need not read them again."""
        grants = list(self._granted.values())
        self._begin_training(grants, check_every_step)
        self.report = self._command(grants, final=True)

    def _collect(self) -> bool:
        """Waits for new seals, and says whether there will be no more."""
        request = {"stage": self._stage, "known": len(self.seals), "wait": _POLL_SECONDS}

        def news(reply: dict[str, Any]) -> bool:
            if self._abandoned:
                raise Halted
            return bool(reply["seals"] or reply["closed"])

        reply = self._cluster.poll(self._cluster.chief, "sealed", request, news, "stall_timeout")
        for record in reply["seals"]:
            key = tuple(record["key"])
            self.seals[key] = SplitReport(**record | {"key": key})
        return bool(reply["closed"])

    def _ready(self) -> list[Key]:
        ready = []
        while self._next is not None and self._next in self.seals:
            ready.append(self._next)
            self._next = next(self._order, None)
        return ready

    def _train(self, keys: list[Key], final: bool) -> None:
        seals = [self.seals[key] for key in keys if self.seals[key].rows]
        grants = [(seal.key, seal.attempt, seal.rows, seal.rotation) for seal in seals]
        self._granted |= {grant[0]: grant for grant in grants}
        if self._purpose == "count" or not (grants or (final and self._begun)):
            return
        if not self._begun and self._purpose != "train":
            self._workers.begin_scoring(rehearsal=self._purpose == "rehearse")
        elif not self._begun:
            self._begin_training(grants, check_every_step=False)
        self._begun = True
        self.report = self._command(grants, final)

    def _command(self, grants: list[Any], final: bool) -> Any:
        started = time.monotonic()
        reports = self._cluster.everywhere("train", grants=grants, final=final)
        self.training_seconds += time.monotonic() - started
        return reports[0] and reports[0] | {
            "step_losses": np.sum([each["step_losses"] for each in reports], 0).tolist()
        }

    def _begin_training(self, grants: list[Any], check_every_step: bool) -> None:
        workers = self._workers
        if workers.xla is None and workers.model:
            _, _, _, rotation = grants[0]  # the node with this rank has the split's first row
            faster = self._cluster.command(self._cluster.nodes[rotation], "try_xla", grant=grants[0])
            workers.model = workers.model.model_copy(update={"xla": faster})
        workers.begin(check_every_step)


def _sortable(key: Key) -> list[tuple[bool, Any]]:
    """An outer join in a transform leaves some rows without an origin, so keys may mix numbers and text."""
    return [(isinstance(each, str), each) for each in key]
