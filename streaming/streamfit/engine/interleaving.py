"""Sends the nodes the rows that are due and the events that have arrived, in the order of their times.

So an event of a backlog is predicted by the model that a live run would have had then.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pyarrow as pa

from streamfit.engine.held_model import HeldModel
from streamfit.engine.split_trainer import SplitTrainer
from streamfit.engine.workers import Workers
from streamfit.join.lessons import Lesson
from streamfit.protocol.training import SplitAssignment
from streamfit_connectors.records.contract import Column

Predictions = dict[tuple[str, str], np.ndarray]
"""By model and output. A row that was not predicted has NaN."""
_ROWS_AT_ONCE = 16_384


class Interleaving:
    """Feeds one micro-batch. The rows that are learned make the same minibatches as they would alone."""

    def __init__(
        self,
        workers: Workers,
        trainer: SplitTrainer,
        models: Sequence[HeldModel],
        columns: tuple[Column, ...],
        can_predict: bool,
    ) -> None:
        """Unless it `can_predict` already, it does so only after its first step: nobody would serve it before."""
        self._workers, self._trainer, self._can_predict = workers, trainer, can_predict
        self._batch_size = models[0].spec.settings.model.batch_size
        self._routing = workers.open_attempt(columns, models)
        self._rows = self._splits = 0
        self._beside = ThreadPoolExecutor(1, "streamfit-interleaving")
        self._running: Future[None] | None = None

    def feed(self, lessons: Iterable[Lesson], events: pa.RecordBatch | None, times: np.ndarray) -> Predictions:
        """Each of the `events` is predicted before any row is learned that is due at its time or later."""
        self._predictions: Predictions = {}
        self._count, done = len(times), 0
        for lesson in lessons:
            before = np.searchsorted(lesson.due, times[done:])
            pieces = list(self._pieces(lesson, before[before < len(lesson.due)], done))
            self._send([(lesson.rows if is_learned else events, rows, is_learned) for rows, is_learned in pieces])
            done += int(np.count_nonzero(before < len(lesson.due)))
        if done < len(times) and self._has_stepped(self._rows):
            self._send([(events, range(done, len(times)), False)])
        self._await_nodes()
        return self._predictions

    def close(self) -> None:
        """After a failure too, no command may outlive the attempt."""
        self._beside.shutdown()

    def _pieces(self, lesson: Lesson, before: np.ndarray, first: int) -> Iterator[tuple[range, bool]]:
        """`before` has, for each event from `first` on, the lesson's rows that precede it."""
        learned, sent = 0, self._rows
        edges = [0, *(np.flatnonzero(np.diff((sent + before) // self._batch_size)) + 1).tolist(), len(before)]
        for start, stop in pairwise(edges if len(before) else ()):
            yield range(learned, learned := int(before[start])), True
            if self._has_stepped(sent + learned):
                yield range(first + start, first + stop), False
        yield range(learned, len(lesson.due)), True

    def _has_stepped(self, rows: int) -> bool:
        return self._can_predict or rows >= self._batch_size

    def _send(self, pieces: Sequence[tuple[pa.RecordBatch, range, bool]]) -> None:
        """The nodes work on some rows while the next are sent."""
        splits: list[SplitAssignment] = []
        predicted: list[np.ndarray] = []
        parts = [
            (rows, span[at : at + _ROWS_AT_ONCE], kind)
            for rows, span, kind in pieces
            for at in range(0, len(span), _ROWS_AT_ONCE)
        ]
        with self._workers.cluster.reaching(), self._routing.sender() as sender:
            for number, (rows, span, is_learned) in enumerate(parts, 1):
                report = sender.open((self._splits,))
                report.rotation = (self._rows if is_learned else span.start) % len(self._routing.nodes)
                sender.send(report, rows.slice(span.start, len(span)))
                splits.append(SplitAssignment(report.key, report.attempt, len(span), report.rotation, not is_learned))
                self._splits, self._rows = self._splits + 1, self._rows + len(span) * is_learned
                predicted += [] if is_learned else [np.arange(span.start, span.stop)]
                if number == len(parts) or (sum(each.rows for each in splits) >= _ROWS_AT_ONCE and self._is_idle()):
                    sender.flush()
                    self._await_nodes()
                    self._running = self._beside.submit(self._run, splits, predicted)
                    splits, predicted = [], []

    def _is_idle(self) -> bool:
        return self._running is None or self._running.done()

    def _await_nodes(self) -> None:
        if self._running:
            self._running.result()

    def _run(self, splits: Sequence[SplitAssignment], predicted: Sequence[np.ndarray]) -> None:
        self._trainer.run(splits, final=False)
        if not predicted:
            return
        places, workers = np.concatenate(predicted), len(self._routing.nodes)

        def collect(held: HeldModel) -> None:
            for output, width in held.widths.items():
                if (key := (held.name, output)) not in self._predictions:
                    self._predictions[key] = np.full((self._count, width), np.nan, np.float32)
                for rank, values in enumerate(held.predictions(output)):
                    self._predictions[key][places[places % workers == rank]] = values

        self._trainer.each_model(collect)
