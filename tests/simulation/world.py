"""One schedule: the store, the faults, and a supervisor that starts drivers until all the input is committed."""

from collections import Counter
from dataclasses import fields
from random import Random

from streamfit.engine import events as e
from tests.simulation.clock import Clock, Process
from tests.simulation.driver import Driver
from tests.simulation.invariants import DURABLE_FIRST, EXACTLY_ONCE, FENCING, PROGRESS, Violation, require
from tests.simulation.operator import Operator
from tests.simulation.records import Manifest
from tests.simulation.scenario import Scenario

_MOST_TICKS = 5000
_LONGEST_WITHOUT_PROGRESS = 4 * 3600
"""Seconds. It is more than the most faults can cost, if each is a frozen node or a slow write."""


class Store:
    """What is durable."""

    def __init__(self):
        self.token = 0
        self.logged = 0
        """How many batches the range log has."""
        self.commits = [Manifest()]
        self.published = ()

    def log(self, batch):
        require(batch in (self.logged - 1, self.logged), EXACTLY_ONCE, "a range is logged out of order")
        self.logged = batch + 1

    def publish(self, head):
        require(head in self.commits, DURABLE_FIRST, "what is published is no commit")
        self.published = head.model


class World(Process):
    """Everything outside the drivers. Faults cease after the scenario's `most_faults`."""

    def __init__(self, seed):
        super().__init__(Clock())
        self.seed = seed
        self.random = Random(seed)
        self.scenario = Scenario(self.random)
        self.store = Store()
        self.spark_checkpoint = 0
        """The batch that Spark would give next, for a source that has no range log."""
        self.replayed_until = 0
        self.faults = 0
        self.trace = []
        self._drivers = []
        self._runs = 0
        self._progressed = 0

    def run(self):
        self._start_driver()
        for _ in range(_MOST_TICKS):
            if not self.clock.tick():
                if not self._drivers:
                    return
                self._stop_at_rest()
            if self._drivers and self.clock.now > self._progressed + _LONGEST_WITHOUT_PROGRESS:
                raise Violation(PROGRESS, "nothing has been committed for hours")
        raise Violation(PROGRESS, "the schedule goes round in circles")

    def record(self, driver, what):
        self.trace.append((self.clock.now, driver.name, what))

    def pause(self):
        """How long some work takes: often a moment, and now and then longer than a stop will wait."""
        draw = self.random.random()
        return draw if draw < 0.85 else 20 * (draw - 0.85) if draw < 0.98 else 2000 * (draw - 0.98)

    def claim_token(self):
        self.store.token += 1
        for driver in self._drivers:
            if driver.token:
                driver.after(2 + 5 * self.pause(), driver.notice_takeover)
        return self.store.token

    def commit(self, head):
        require(head.sequence == len(self.store.commits), EXACTLY_ONCE, "a commit does not follow the head")
        self.store.commits.append(head)
        self._progressed = self.clock.now

    def supervise(self):
        """Starts a driver if there is work and none to do it."""
        if not (self._drivers or self._is_all_committed()):
            self._start_driver()

    def ended(self, driver, ending):
        self.record(driver, ending)
        self._drivers.remove(driver)
        self._progressed = self.clock.now
        self.supervise()

    def maybe_crash(self, process, moment):
        if moment in self.scenario.crashes and self.random.random() < 0.8:
            self.after(self.pause(), self._strike, process, f"crash in the {moment}")

    def happens(self, fault, rarity=1):
        """Decides whether a fault befalls the work in hand."""
        scenario = self.scenario
        if fault not in scenario.faults_of_work or self.faults >= scenario.most_faults:
            return False
        if self.random.random() * rarity > scenario.fault_chance:
            return False
        self.faults += 1
        self.trace.append((self.clock.now, "!", fault))
        return True

    def maybe_fail(self, fault, errors, rarity=1):
        if fault in self.scenario.faults_of_work and self.happens(fault, rarity):
            raise self.random.choice(errors)(fault)

    def maybe_strike(self, driver):
        """Perhaps plans a fault for a little later, whatever the driver is doing then."""
        scenario = self.scenario
        if scenario.faults_at_any_moment and self.random.random() < scenario.fault_chance / 6:
            self.after(self.pause(), self._strike, driver, self.random.choice(scenario.faults_at_any_moment))

    def _strike(self, driver, fault):
        is_alive = not driver.has_crashed if isinstance(driver, Operator) else driver in self._drivers
        if not is_alive or self.faults >= self.scenario.most_faults:
            return
        self.faults += 1
        self.trace.append((self.clock.now, f"!{driver.name}", fault))
        match fault:
            case "node dies" | "node freezes" | "host goes bad":
                driver.nodes.has_sound_hosts &= fault != "host goes bad"
                driver.nodes.lose(is_frozen=fault == "node freezes")
                driver.watch()
            case "stream fails":
                driver.fail_stream()
            case "stop" | "forced stop":
                driver.after(0, driver.post, e.StopAsked(is_forced=fault == "forced stop"))
            case "promote":
                driver.after(0, driver.resume, driver.promote())
            case "promote offline" | "migrate" | "replay":
                Operator(self).start(fault)
            case "second driver":
                driver.frozen_until = max(driver.frozen_until, self.clock.now + self.random.choice((0, 5, 30, 2000)))
                self._start_driver()
            case _:
                driver.has_crashed = True
                if driver in self._drivers:
                    self.ended(driver, "crashed")
                self.supervise()

    def _start_driver(self):
        self._runs += 1
        self._drivers.append(driver := Driver(self, f"d{self._runs}"))
        driver.after(self.pause(), driver.post, e.Timer())

    def _is_all_committed(self):
        head = self.store.commits[-1]
        return head.model == self.scenario.model_before(self.scenario.batches, head.excluded)

    def _stop_at_rest(self):
        """Nothing more will happen by itself, which is right only for a driver that waits for more input."""
        for driver in self._drivers:
            require(driver.token, PROGRESS, "a run hangs in its start")
            require(driver.has_newest_token, FENCING, "a superseded driver has not ended")
            require(not (driver.is_halted or self.scenario.until_idle), PROGRESS, "a run that should end hangs")
            require(self._is_all_committed(), PROGRESS, "a run hangs with input left")
            require(self.store.logged <= self.store.commits[-1].next_batch, PROGRESS, "a logged batch is left")
            require(driver.state.phase == "waiting", PROGRESS, f"a run at rest is {driver.state.phase}")
            driver.post(e.StopAsked())


def simulate(seeds):
    """Runs a schedule for each seed, and counts the types of event and effect, the faults and the endings."""
    reached = Counter()
    for seed in seeds:
        world = World(seed)
        try:
            world.run()
        except (Violation, Exception) as error:
            error.add_note(describe(world))
            raise
        reached.update(
            type(what) if type(what) is not str else f"{'fault' if who[0] == '!' else 'ending'}: {what}"
            for _, who, what in world.trace
        )
    return reached


def describe(world, last=120):
    """Returns the seed, the scenario and the end of the trace, in which effects are indented and faults have a `!`."""
    lines = [f"Repeat with: python -m tests.simulation --schedules 1 --seed {world.seed}", str(world.scenario)]
    for time, who, what in world.trace[-last:]:
        if not isinstance(what, str):
            values = ", ".join(repr(getattr(what, field.name)) for field in fields(what))
            what = f"{'    ' if isinstance(what, e.Effect) else ''}{type(what).__name__}({values})"
        lines.append(f"{time:9.2f} {who:4} {what}")
    return "\n".join(lines)
