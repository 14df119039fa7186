"""The real transitions keep every invariant, in schedules that reach everything."""

from streamfit.engine import events as e
from tests.simulation.scenario import AT_ANY_MOMENT, CRASHES, OF_WORK
from tests.simulation.world import World, describe, simulate

ENDINGS = ("idle", "stop", "forced stop", "feed timeout", "superseded", "crashed")
FAILURES = ("refusal", "failure", "out of retries", "write timeout")


def test_ten_thousand_schedules_keep_every_invariant_and_reach_every_event_effect_fault_and_ending():
    reached = simulate(range(10_000))

    expected = [*e.Event.__subclasses__(), *e.Effect.__subclasses__()]
    expected += [f"fault: {each}" for each in (*OF_WORK, *AT_ANY_MOMENT)]
    expected += [f"fault: crash in the {each}" for each in CRASHES]
    expected += [f"ending: {each}" for each in (*ENDINGS, *FAILURES)]
    assert [each for each in expected if reached[each] < 20] == []


def test_a_seed_always_gives_the_same_schedule():
    def trace(seed):
        (world := World(seed)).run()
        return describe(world, last=len(world.trace))

    assert [trace(seed) for seed in range(50)] == [trace(seed) for seed in range(50)]
