"""What must hold in every schedule. It is judged from what the world has seen, and not from the engine's state."""

from streamfit.cluster.halt import Halted
from streamfit.engine import events as e
from streamfit.engine.events import Lane
from streamfit.engine.transitions import GRACE_SECONDS
from streamfit.protocol.errors import CheckpointError, Domain, FeedTimeout, Superseded, transient_domain
from tests.simulation.records import PROMOTION

EXACTLY_ONCE = "exactly once"
FENCING = "fencing"
DURABLE_FIRST = "durable first"
ONE_AT_A_TIME = "one effect at a time on a lane"
RESTARTS = "only what failed is restarted"
RETRIES = "one fault is one retry, after its pause"
REPLIES = "every caller gets one reply"
PROGRESS = "every run ends or makes progress"
ENDINGS = "a run ends only for a reason"
PURITY = "step leaves its input as it is"

LONGEST_CLOSE = 60


class Violation(BaseException):
    """A broken invariant. It is no Exception, so that it cannot pass for an effect's failure."""

    def __init__(self, invariant, detail):
        super().__init__(f"{invariant}: {detail}")
        self.invariant = invariant


def require(condition, invariant, detail):
    if not condition:
        raise Violation(invariant, detail)


def require_prefix(scenario, commit):
    if commit.model != (expected := scenario.model_before(commit.next_batch, commit.excluded)):
        raise Violation(EXACTLY_ONCE, f"{commit} should hold {expected}")


class RunChecker:
    """Watches the events that one driver's engine is given, and the effects that it asks for."""

    def __init__(self, driver):
        self._driver, self._store, self._scenario = driver, driver.store, driver.scenario
        self._clock = driver.clock
        self._seen = set()
        self._busy = set()
        self._callers = {}
        self._reported = None
        self._counted = []
        self._not_before = {}
        self._may_relaunch = False
        self._restarted_in_vain = False
        self._model_failures = 0
        self._reasons = []
        """The errors with which the run may end."""
        self._is_superseded = False
        self._stop_asked = None
        self._interrupted = None

    def step(self, event, effects):
        kind = type(event)
        self._seen.add(kind)
        self._was_skipped = kind is e.Skipped
        if kind is e.Submitted:
            self._promotions_before = self._reported.promotions
        if event.frees:
            self._busy.remove(event.frees)
        if kind is e.Submitted or kind is e.ScoringAsked:
            self._callers[event.reply] = event
        elif kind is e.Fenced:
            self._reported = event.head
        elif kind is e.Restored:
            self._restarted_in_vain = False
        elif kind is e.Scored:
            self._may_relaunch |= bool(event.error)  # the publisher counts that failure
        elif kind is e.Failed:
            self._failed(event, effects)
        elif kind is e.StopAsked:
            self._stop_asked = event
            self._told_of(event.error)
            require(self._interrupted is not None or effects, PROGRESS, "a stop was passed over")
        for effect in effects:
            if effect.lane:
                self._started(effect)
            if check := self._CHECKS.get(type(effect)):
                check(self, effect)

    def ended(self, failure):
        """Returns the kind of ending."""
        driver, scenario, head = self._driver, self._scenario, self._store.commits[-1]
        require(not self._callers, REPLIES, "the run ended while a caller waited")
        longest = GRACE_SECONDS + scenario.settings.stall_timeout + LONGEST_CLOSE
        require(self._clock.now <= max(self._interrupted, driver.frozen_until) + longest, PROGRESS, "a slow stop")
        if failure is None and self._stop_asked:
            return "forced stop" if self._stop_asked.is_forced else "stop"
        if failure is None:
            require(e.SourceEnded in self._seen, ENDINGS, "the run ended well, unasked and before its source")
            is_whole = head.model == scenario.model_before(scenario.batches, head.excluded)
            require(is_whole or not driver.has_newest_token, EXACTLY_ONCE, "input was left over")
            if scenario.publishes and driver.world.faults == driver.earlier_faults and driver.has_newest_token:
                require(self._store.published == head.model, PROGRESS, "the last commit was not published")
            return "idle"
        if failure in self._reasons:
            if isinstance(failure, Superseded):
                return "superseded"
            return "failure" if e.SourceStarted in self._seen else "refusal"
        if isinstance(failure, FeedTimeout):
            return "feed timeout"
        if "Gave up" in str(failure):
            require(len(self._counted) >= scenario.settings.max_retries, ENDINGS, "it gave up with retries left")
            return "out of retries"
        was_held_up = driver.had_slow_write or driver.frozen_until
        require(type(failure) is CheckpointError and was_held_up, ENDINGS, f"nothing explains {failure!r}")
        return "write timeout"

    def _told_of(self, error):
        self._reasons.append(error)
        self._is_superseded |= isinstance(error, Superseded)

    def _failed(self, event, effects):
        self._busy.remove(event.lane)
        error, domain = event.error, transient_domain(event.error)
        self._model_failures += domain is Domain.MODEL
        is_second_of_model = domain is Domain.MODEL and self._model_failures > 1
        is_final = not domain or is_second_of_model or event.lane is Lane.PUBLISH
        if not isinstance(error, Halted) and (is_final or e.SourceStarted not in self._seen):
            self._told_of(error)
        retry = next((each for each in effects if isinstance(each, e.ReportRetry)), None)
        if retry:
            require(domain, RETRIES, "a permanent failure is tried again")
            require(error not in self._counted, RETRIES, f"{error!r} was counted twice")
            self._counted.append(error)
            lane = Lane.NODES if event.lane is Lane.COMMIT and domain is Domain.CLUSTER else event.lane
            self._not_before[lane] = self._clock.now + retry.pause
            self._may_relaunch |= lane is Lane.NODES
        elif self._interrupted is None and not any(isinstance(each, e.Interrupt) for each in effects):
            require(domain is Domain.CLUSTER and self._may_relaunch, RETRIES, f"{error!r} was not counted")

    def _started(self, effect):
        lane = effect.lane
        require(lane not in self._busy, ONE_AT_A_TIME, lane)
        self._busy.add(lane)
        require(not self._is_superseded or lane is Lane.CLOSE, FENCING, "a driver that knows it is superseded goes on")
        if (due := self._not_before.pop(lane, None)) and self._interrupted is None:
            require(self._clock.now >= due, RETRIES, "the pause was cut short")
            may_wait = lane in (Lane.SOURCE, Lane.NODES) or self._driver.frozen_until  # for a commit's outcome
            require(may_wait or self._clock.now == due, RETRIES, "the retry is later than was announced")

    def _fence(self, effect):
        require({e.Validated, e.Launched} <= self._seen, FENCING, "the token is claimed before the job has passed")
        require(self._interrupted is None, FENCING, "a run that is stopping claims the token")

    def _write(self, effect):
        require(e.Fenced in self._seen, FENCING, "a write without a token")

    def _restore(self, effect):
        require(effect.head in self._store.commits, DURABLE_FIRST, "what is restored is no commit")
        if effect.relaunch:
            require(self._driver.nodes.have_failed, RESTARTS, "sound nodes are relaunched")
            require(self._may_relaunch, RETRIES, "a relaunch was not counted")
            self._may_relaunch = False
            is_in_vain = effect.in_place and self._restarted_in_vain
            require(not is_in_vain, RESTARTS, "nodes are restarted in place again, though that has just failed")
            self._restarted_in_vain = effect.in_place

    def _train(self, effect):
        is_current = self._driver.nodes.migrations == effect.base.migrations
        require(is_current, DURABLE_FIRST, "the nodes hold the model from before a migration")
        is_logged = effect.plan == PROMOTION or effect.plan < self._store.logged
        require(is_logged or not self._scenario.is_replayable, DURABLE_FIRST, "a batch is trained before it is logged")

    def _score(self, effect):
        require(self._callers.pop(effect.reply, None), REPLIES, "nobody waits for this score")
        require(effect.head in self._store.commits, DURABLE_FIRST, "what is scored is no commit")
        is_held = self._driver.nodes.model == effect.head.model
        require(is_held, DURABLE_FIRST, "the nodes would score another model than the commit's")

    def _reply(self, effect):
        asked = self._callers.pop(effect.reply, None)
        require(asked, REPLIES, "nobody waits for this reply")
        if effect.is_refusal:
            require(self._interrupted is not None, REPLIES, "a run that goes on refuses a caller")
        elif asked.batch.number == PROMOTION:
            is_settled = self._was_skipped or self._reported.promotions > self._promotions_before
            require(is_settled, DURABLE_FIRST, "a promotion is acknowledged before it is committed")
        elif self._scenario.is_replayable:
            require(asked.batch.number < self._store.logged, DURABLE_FIRST, "acknowledged before it is logged")
        else:
            number = asked.batch.number
            is_safe = number < self._store.commits[-1].next_batch or number in self._scenario.empty
            require(is_safe, DURABLE_FIRST, "acknowledged before it is committed")

    def _report(self, effect):
        require(effect.head in self._store.commits, DURABLE_FIRST, "what is reported is no commit")
        numbers = [each.manifest.next_batch - 1 for each in effect.batches if each.has_input]
        require(
            max(numbers, default=-1) < effect.head.next_batch, DURABLE_FIRST, "a batch is reported before its commit"
        )
        promotions = self._reported.promotions + len(effect.batches) - len(numbers)
        require(promotions == effect.head.promotions, EXACTLY_ONCE, "a promotion is lost or repeated")
        learned = tuple(number for number in numbers if number not in {*self._scenario.empty, *effect.head.excluded})
        require(self._reported.model + learned == effect.head.model, EXACTLY_ONCE, "reports skip or repeat a batch")
        self._reported = effect.head

    def _interrupt(self, effect):
        if self._interrupted is not None:
            return
        self._interrupted = self._clock.now
        if isinstance(self._driver.state.failure, FeedTimeout):
            quiet = self._clock.now - self._driver.last_data
            require(quiet >= self._scenario.settings.feed_timeout, ENDINGS, "the feed timeout came early")
            is_committed = not self._callers.keys() - {self._driver.scoring} and (
                self._store.logged <= self._store.commits[-1].next_batch or not self._driver.has_newest_token
            )
            require(is_committed, ENDINGS, "the feed timeout says that everything is committed")

    _CHECKS = {  # noqa: RUF012
        e.Fence: _fence,
        e.RunSource: _write,
        e.Log: _write,
        e.Commit: _write,
        e.Publish: _write,
        e.Restore: _restore,
        e.Train: _train,
        e.Score: _score,
        e.Reply: _reply,
        e.Report: _report,
        e.Interrupt: _interrupt,
    }
