"""Each class is the real transitions with one small mistake, which the simulation must catch."""

import math
import re
from dataclasses import replace

import pytest

from streamfit.engine import events as e
from streamfit.engine import transitions
from streamfit.engine.events import Lane
from streamfit.engine.state import Mode, Nodes, State
from streamfit.engine.transitions import Transition
from tests.simulation import invariants
from tests.simulation.invariants import Violation
from tests.simulation.world import simulate


class RetriesOnHalfTrainedNodes(Transition):
    """After a failed read the nodes are sound, so it does not restore them."""

    def failed(self, lane, error):
        before = self.state.nodes, self.state.trained
        super().failed(lane, error)
        if self.state.nodes is Nodes.STALE:
            self.state.nodes, self.state.trained = before


class KeepsBatchesThatTheNodesHaveLost(Transition):
    def lose_state(self, nodes):
        trained = self.state.trained
        super().lose_state(nodes)
        if self.state.mode is Mode.RUNNING:
            self.state.trained = trained


class AcknowledgesBeforeTheCommit(Transition):
    """It lets Spark go on once a batch is trained, though only Spark could give that batch again."""

    def apply(self, event):
        super().apply(event)
        if isinstance(event, e.Trained) and not self.state.unlogged:
            self.acknowledge()


class ClaimsTheTokenBeforeLaunching(Transition):
    def start(self, effect):
        super().start(e.Fence() if isinstance(effect, e.Launch) else effect)


class RelaunchesAfterAFailureOfTheLog(Transition):
    def failed(self, lane, error):
        super().failed(lane, error)
        if lane is Lane.LOG:
            self.lose_state(Nodes.BROKEN)


class AlwaysRestartsInPlace(Transition):
    def start(self, effect):
        super().start(replace(effect, in_place=True) if isinstance(effect, e.Restore) else effect)


class CountsOneLossOfTheNodesTwice(Transition):
    def failed(self, lane, error):
        if self.state.nodes is Nodes.BROKEN:
            self.state.nodes = Nodes.STALE
        super().failed(lane, error)


class ForgetsWaitingCallers(Transition):
    def refuse_callers(self):
        pass


class SharesItsLanesWithTheEarlierState(Transition):
    def __init__(self, state, now):
        super().__init__(state, now)
        self.state.busy = state.busy


def assert_caught_by(invariant):
    with pytest.raises(Violation) as caught:
        simulate(range(10_000))

    assert caught.value.invariant == invariant
    (report,) = caught.value.__notes__
    assert "--seed" in report
    assert re.search(r"^ +[0-9.]+ d[0-9]+ +[A-Z][A-Za-z]+\(", report, re.MULTILINE)


@pytest.mark.parametrize(
    ("bug", "invariant"),
    [
        (RetriesOnHalfTrainedNodes, invariants.EXACTLY_ONCE),
        (KeepsBatchesThatTheNodesHaveLost, invariants.EXACTLY_ONCE),
        (AcknowledgesBeforeTheCommit, invariants.DURABLE_FIRST),
        (ClaimsTheTokenBeforeLaunching, invariants.FENCING),
        (RelaunchesAfterAFailureOfTheLog, invariants.RESTARTS),
        (AlwaysRestartsInPlace, invariants.RESTARTS),
        (CountsOneLossOfTheNodesTwice, invariants.RETRIES),
        (ForgetsWaitingCallers, invariants.REPLIES),
        (SharesItsLanesWithTheEarlierState, invariants.PURITY),
    ],
)
def test_a_planted_bug_is_caught_by_its_invariant(monkeypatch, bug, invariant):
    monkeypatch.setattr(transitions, "Transition", bug)

    assert_caught_by(invariant)


def test_a_write_without_a_deadline_is_caught_as_a_hang(monkeypatch):
    monkeypatch.setattr(State, "write_deadline", math.inf)

    assert_caught_by(invariants.PROGRESS)


def test_a_superseded_driver_that_drains_like_any_other_is_caught_writing(monkeypatch):
    monkeypatch.setattr(transitions, "Superseded", ())

    assert_caught_by(invariants.FENCING)
