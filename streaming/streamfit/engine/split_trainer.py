"""Has each of a job's models train on, or score, splits that the nodes hold."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum, auto

import numpy as np

from streamfit.engine.held_model import HeldModel
from streamfit.engine.workers import Workers
from streamfit.protocol.training import SplitAssignment, StepLoss, Train, TrainingReport


class Purpose(Enum):
    """What the nodes do with the rows as they arrive."""

    TRAIN = auto()
    SCORE_IN_TRAINING_MODE = auto()
    SCORE = auto()
    COUNT = auto()


class SplitTrainer:
    """One pass over a micro-batch. `models` has the champion first, and only that one scores."""

    def __init__(
        self,
        workers: Workers,
        models: Sequence[HeldModel],
        purpose: Purpose,
        check_every_step: bool = False,
        adds_to_scores: bool = True,
    ) -> None:
        self._workers, self._purpose = workers, purpose
        self._models = models if purpose in (Purpose.TRAIN, Purpose.COUNT) else models[:1]
        self._check_every_step, self._adds_to_scores = check_every_step, adds_to_scores
        self.reports: dict[str, TrainingReport] = {}
        """By model. It is empty if the batch had no row to train."""
        self.has_begun = False
        self.seconds = 0.0

    def run(self, splits: Sequence[SplitAssignment], final: bool) -> None:
        """With `Purpose.COUNT`, it takes only the splits that are to be predicted."""
        splits = [each for each in splits if each.is_predicted or self._purpose is not Purpose.COUNT]
        if not self.has_begun and (first := next((each for each in splits if not each.is_predicted), None)):
            if self._purpose is Purpose.TRAIN:
                self.each_model(lambda held: held.begin(self._check_every_step, first.rotation))
            else:
                self._models[0].begin_scoring(in_training_mode=self._purpose is Purpose.SCORE_IN_TRAINING_MODE)
            self.has_begun = True
        if splits or (final and self.has_begun):
            started = time.monotonic()
            self.each_model(lambda held: self._train(held, splits, final and self.has_begun))
            self.seconds += time.monotonic() - started

    def each_model(self, action: Callable[[HeldModel], None]) -> None:
        """A challenger that fails is retired."""
        champion, *challengers = self._models
        action(champion)
        for held in (each for each in challengers if each.name not in self._workers.retired):
            with self._workers.retiring(held.name):
                action(held)

    def _train(self, held: HeldModel, splits: Sequence[SplitAssignment], final: bool) -> None:
        # Held-out rows may be scored for a challenger, in the champion's place.
        is_challenger = held is not self._models[0] or self._purpose is Purpose.SCORE
        reports = held.train(Train(splits, final, held.name, is_challenger, self._adds_to_scores))
        if final:
            self.reports[held.name] = combined([each for each in reports if each])


def combined(reports: Sequence[TrainingReport]) -> TrainingReport:
    """The chief's report, with each step's loss summed over the nodes."""
    losses = np.sum([each.step_losses for each in reports], 0).tolist()
    return replace(reports[0], step_losses=[StepLoss(*step) for step in losses])
