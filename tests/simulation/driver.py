"""One run of the job: the real `step`, with stand-ins for the runner, the watchdog and the service's effects."""

import math
from contextlib import suppress

from streamfit.cluster.halt import Halted
from streamfit.engine import events as e
from streamfit.engine.state import Mode, State
from streamfit.engine.transitions import step
from streamfit.protocol.errors import Domain, SourceError, Superseded, transient_domain
from tests.simulation.clock import Process, Signal
from tests.simulation.invariants import PURITY, RunChecker, require, require_prefix
from tests.simulation.records import NO_ROWS, PROMOTION, SOME_ROWS, Nodes, PendingBatch, TrainedBatch
from tests.simulation.scenario import EXPORTING, LAUNCHING, READING, STORING, TRAINING


class Driver(Process):
    """Each effect on a lane is a thread, and follows the method of `Service` or `BatchTrainer` that it stands for."""

    def __init__(self, world, name):
        super().__init__(world.clock)
        self.world, self.name, self.store, self.scenario = world, name, world.store, world.scenario
        self.state = State(self.scenario.settings, self.scenario.commit_every, self.scenario.publishes)
        self.nodes = Nodes()
        self.token = None
        self.earlier_faults = world.faults
        self.had_slow_write = self.has_ended = self.is_halted = False
        self.last_data = math.inf
        self.scoring = None
        self._checker = RunChecker(self)
        self._is_forced = False
        self._head_is_known = True
        self._query = self._submitting = None
        self._publish_due = self._timer = self._look = math.inf
        self._look_gap = 0.1

    @property
    def has_newest_token(self):
        return self.token == self.store.token

    def post(self, event):
        """Does what the runner does with an event."""
        if self.has_ended:
            return
        world, state, now = self.world, self.state, self.clock.now
        before = {**vars(state), "busy": dict(state.busy), "backoff": dict(state.backoff)}
        world.record(self, event)
        self.state, effects = step(state, event, now)
        require(vars(state) == before, PURITY, "the earlier state has changed")
        for effect in effects:
            world.record(self, effect)
        self._checker.step(event, effects)
        for effect in effects:
            perform = self._EFFECTS[type(effect)]
            if effect.lane:
                self.resume(self._serve(effect.lane, perform(self, effect)))
            elif perform:
                perform(self, effect)
        if self.state.mode is Mode.STOPPED:
            self.has_ended = True
            world.ended(self, self._checker.ended(self.state.failure))
            return
        if (timer := self.state.next_timer(now)) < self._timer:
            self._timer = timer
            self.clock.at(timer, self, self._ring, timer)
        if type(event) is e.SourceStarted:
            self.last_data = min(self.last_data, now)
        elif type(event) is e.Trained and event.batch.manifest.batch_rows is SOME_ROWS and not self.nodes.loss:
            self.last_data = now
        self._look_gap = 4 * self._look_gap if type(event) is e.Inspected else 0.1
        self.watch()
        world.maybe_strike(self)

    def _ring(self, timer):
        if timer == self._timer:
            self._timer = math.inf
            self.post(e.Timer())

    def _serve(self, lane, work):
        try:
            event = yield from work
        except Exception as error:
            event = e.Failed(lane, Halted() if self._is_forced else error)
        self.post(event)

    # The watchdog

    def watch(self):
        """Plans an inspection, but only one with news, since steady ticks would hide a missing timer."""
        news = self._publish_due
        if self.nodes.loss and not self.nodes.is_frozen:
            news = 0
        elif timeout := self.scenario.settings.feed_timeout:
            news = min(news, self.last_data + timeout)
        if news < self._look and self.token and not self.is_halted:
            look = max(news, self.clock.now) + self._look_gap
            if look < self._look:
                self._look = look
                self.clock.at(look, self, self._inspect, look)

    def _inspect(self, look):
        if look == self._look and not self.is_halted:
            self._look = math.inf
            are_alive = not self.nodes.loss or self.nodes.is_frozen
            self.post(e.Inspected(are_alive, publish_is_due=self.clock.now >= self._publish_due))

    def notice_takeover(self):
        if not self.is_halted:
            self.post(e.StopAsked(Superseded("another driver has taken over")))

    # The store

    def _require_newest(self):
        if not self.has_newest_token:
            raise Superseded("another driver has taken over")

    def _begin_write(self):
        world = self.world
        yield world.pause()
        world.maybe_fail("write", STORING)
        if world.happens("slow write"):
            self.had_slow_write = True
            yield world.random.uniform(100, 1500)
        if world.happens("hung write"):
            self.had_slow_write = True
            yield Signal()

    def _end_write(self):
        yield self.world.pause()
        self.world.maybe_fail("lost reply", (TimeoutError,))

    def _validate(self, effect):
        yield self.world.pause()
        self.world.maybe_fail("read", READING, rarity=4)
        return e.Validated()

    def _fence(self, effect):
        if self.world.random.random() < 0.2:  # or few runs would get any further
            yield from self._begin_write()
        self.token = self.world.claim_token()
        head = self._head = self.store.commits[-1]
        self._next_batch = self.store.logged
        backlog = tuple(PendingBatch(number, number) for number in range(head.next_batch, self.store.logged))
        self._show(head)
        yield self.world.pause()
        return e.Fenced(head, backlog)

    def _log(self, effect):
        yield from self._begin_write()
        self._require_newest()
        self.store.log(effect.batch.number)
        yield from self._end_write()
        return e.Logged()

    def _commit(self, effect):
        if not self._head_is_known:
            yield self.world.pause()
            self.world.maybe_fail("read", STORING)
            self._require_newest()
            self._head = self.store.commits[-1]
        if self._head.sequence == effect.head.sequence:
            self._head_is_known = False
            nodes, model = effect.snapshot or (None, effect.head.model)
            if nodes:
                if self.world.happens("node dies in mid-upload"):
                    nodes.lose()
                yield from self._use(nodes)
            yield from self._begin_write()
            self._require_newest()
            head = effect.batches[-1].manifest._replace(
                sequence=self._head.sequence + 1, model=model, batch_rows=NO_ROWS
            )
            require_prefix(self.scenario, head)
            self.world.commit(head)
            yield from self._end_write()
            self._head = head
        self._head_is_known = True
        return e.Committed(self._head)

    # The source

    def _run_source(self, effect):
        query = self._query = Signal()
        self.world.maybe_fail("source", READING, rarity=1 if self.last_data < math.inf else 4)
        if self._next_batch < self.scenario.backfill:
            self.post(e.SourceStarted())
            while self._next_batch < self.scenario.backfill:
                self._next_batch += 1
                yield from self._submit(PendingBatch(self._next_batch - 1, self._next_batch - 1))
            self.world.maybe_crash(self, "seam")
            yield self.world.pause()
            self.world.maybe_fail("source", READING)
        self.resume(self._stream(query))
        yield self.world.pause() / 10  # the first batch may come before this
        self.post(e.SourceStarted())
        if self.is_halted:
            raise Halted
        yield query
        return e.SourceEnded()

    def _stream(self, query):
        """Spark's callbacks. One may outlive its query, and then Spark repeats a batch that is not logged."""
        world, scenario = self.world, self.scenario
        first = self._next_batch if scenario.is_replayable else world.spark_checkpoint
        for number in range(first, scenario.batches):
            yield max(scenario.arrivals[number] - self.clock.now, 0) + world.pause()
            if query.is_set:
                return
            self._next_batch = number + 1
            try:
                yield from self._submit(PendingBatch(number, number if scenario.is_replayable else None))
            except Halted as halted:
                query.set(halted)
                return
            if not scenario.is_replayable:
                yield world.pause()
                if not query.is_set:
                    world.spark_checkpoint = max(world.spark_checkpoint, number + 1)
        if scenario.until_idle:
            yield world.pause()
            query.set()

    def _submit(self, batch):
        """One caller at a time."""
        earlier, self._submitting = self._submitting, (done := Signal())
        try:
            if earlier and not earlier.is_set:
                yield earlier
            if self.has_ended:
                raise Halted
            self.post(e.Submitted(batch, reply := Signal()))
            yield reply
        finally:
            if not self.has_crashed:
                done.set()

    def promote(self):
        if self.state.has_started:
            with suppress(Halted):
                yield from self._submit(PendingBatch(PROMOTION, None))

    def fail_stream(self):
        if self._query:
            self._query.set(self.world.random.choice(READING)("the stream has failed"))

    # The nodes

    def _use(self, nodes):
        yield self.world.pause()
        if nodes.is_frozen:
            yield self.scenario.settings.stall_timeout
        if nodes.loss:
            raise nodes.loss

    def _work_on_rows(self, fault, errors):
        """A failure to read the rows leaves the nodes sound, and any other may not."""
        yield from self._use(self.nodes)
        try:
            self.world.maybe_fail(fault, errors)
        except Exception as error:
            self.nodes.have_failed |= type(error) not in (SourceError, OSError)
            raise

    def _launch(self, effect):
        yield from self._use(self.nodes)
        self.world.maybe_fail("launch", LAUNCHING, rarity=4)
        self.nodes.model, self.nodes.migrations = self.store.commits[-1].model, self.store.commits[-1].migrations
        return e.Launched()

    def _restore(self, effect):
        if effect.relaunch:
            self.nodes.lose()
            self.nodes = Nodes(has_sound_hosts=self.nodes.has_sound_hosts or not effect.in_place)
            if not self.nodes.has_sound_hosts:
                self.nodes.lose()
            yield from self._work_on_rows("launch", LAUNCHING)
        if self.nodes.loss or (self.nodes.model, self.nodes.migrations) != (effect.head.model, effect.head.migrations):
            self.nodes.model = ("half restored",)
            yield from self._use(self.nodes)
            self.world.maybe_fail("read", (OSError,))
            self.nodes.model, self.nodes.migrations = effect.head.model, effect.head.migrations
        yield 0.01
        return e.Restored()

    def _plan(self, effect):
        yield self.world.pause()
        self.world.maybe_fail("source", READING)
        if effect.batch.number == PROMOTION:
            return e.Planned(PROMOTION)
        is_repeat = effect.batch.range is None and effect.batch.number < effect.base.next_batch
        return e.Skipped() if is_repeat else e.Planned(effect.batch.number)

    def _train(self, effect):
        nodes, number, before = self.nodes, effect.plan, self.nodes.model
        if number == PROMOTION:
            self.world.maybe_crash(self, "promotion")
            yield 0
            if self.world.random.random() < 0.2:  # the challenger has been retired meanwhile
                return e.Skipped()
            promoted = effect.base._replace(batch_rows=NO_ROWS, promotions=effect.base.promotions + 1)
            return e.Trained(TrainedBatch(promoted, has_input=False))
        if number < self.world.replayed_until:
            self.world.maybe_crash(self, "replay")
        is_empty = number in self.scenario.empty or number in effect.base.excluded
        if not is_empty:
            nodes.model = (*before, f"half of {number}")
        yield from self._work_on_rows("train", TRAINING)
        if is_empty and not self.scenario.is_replayable:
            return e.Skipped()
        if not is_empty:
            if number in self.scenario.overflowing and not effect.check_every_step:
                return e.Overflowed()
            if number in self.scenario.voiding:
                self.scenario.voiding.remove(number)
                return e.Voided()
            nodes.model = (*before, number)
        account = effect.base._replace(
            next_batch=number + 1, model=nodes.model, batch_rows=NO_ROWS if is_empty else SOME_ROWS
        )
        return e.Trained(TrainedBatch(account))

    def _take_snapshot(self, effect):
        if all(each.manifest.batch_rows is NO_ROWS for each in effect.batches):
            yield 0
            return e.SnapshotTaken(None)
        yield from self._use(self.nodes)
        return e.SnapshotTaken((self.nodes, self.nodes.model))

    def _score(self, effect):
        try:
            yield from self._work_on_rows("export", TRAINING)
        except Exception as error:
            effect.reply.set(error)
            return e.Scored(error)
        effect.reply.set(effect.head)
        return e.Scored()

    # Publishing, and the rest

    def _publish(self, effect):
        yield 0
        if self._shown.model == self.store.published:
            self._publish_due = math.inf
            return e.Published()
        self._publish_due = self.clock.now + 600
        try:
            head = self.store.commits[-1]
            if self.scenario.has_holdout:
                self.scoring = Signal()
                self.post(e.ScoringAsked(self.scoring))
                head = yield self.scoring
            yield self.world.pause()
            self.world.maybe_fail("export", EXPORTING)
            self._require_newest()
            self.store.publish(head)
            self._publish_due = math.inf
            self._show(self._shown)
        except Exception as error:
            if transient_domain(error) not in (Domain.STORE, Domain.CLUSTER):
                raise
            self._publish_due = self.clock.now + 60
        return e.Published()

    def _show(self, head):
        self._shown = head
        if self.scenario.publishes and head.model != self.store.published and self._publish_due == math.inf:
            self._publish_due = self.clock.now + self.world.pause()

    def _close(self, effect):
        self.nodes.lose()
        yield self.world.pause()
        self.world.maybe_fail("close", (OSError,))
        return e.Closed()

    def _reply(self, effect):
        effect.reply.set(Halted() if effect.is_refusal else None)

    def _report(self, effect):
        self._show(effect.head)

    def _interrupt(self, effect):
        self.is_halted = True
        self._is_forced |= effect.is_forced
        if self._query:
            self._query.set(Halted())

    _EFFECTS = {  # noqa: RUF012
        e.Validate: _validate,
        e.Launch: _launch,
        e.Fence: _fence,
        e.RunSource: _run_source,
        e.Log: _log,
        e.Restore: _restore,
        e.Plan: _plan,
        e.Train: _train,
        e.TakeSnapshot: _take_snapshot,
        e.Commit: _commit,
        e.Score: _score,
        e.Publish: _publish,
        e.Close: _close,
        e.Reply: _reply,
        e.Report: _report,
        e.ReportRetry: None,
        e.Interrupt: _interrupt,
    }
