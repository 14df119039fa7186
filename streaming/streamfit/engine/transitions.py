"""The engine's transitions. They are pure: they do no I/O, read no clock, and leave the given state as it is.

An event first updates the facts. Then every effect that those facts allow is started.
"""

from __future__ import annotations

import math
from copy import copy

from streamfit.cluster.halt import Halted
from streamfit.config.quantities import spell_duration
from streamfit.engine import events as e
from streamfit.engine.events import Effect, Event, Lane
from streamfit.engine.state import Mode, Nodes, State, Task
from streamfit.protocol.errors import (
    CheckpointError,
    Domain,
    FeedTimeout,
    StorageError,
    Superseded,
    transient_domain,
)

GRACE_SECONDS = 15.0
"""How long a stop waits for the batch in hand and its commit. Past that they are left for the next run."""


def step(state: State, event: Event, now: float) -> tuple[State, list[Effect]]:
    """Returns the state after an event, and the effects to run. A run begins with a `Timer`."""
    transition = Transition(state, now)
    transition.apply(event)
    transition.advance()
    return transition.state, transition.effects


def _nodes_after(error: BaseException) -> Nodes:
    """What the nodes need after their task has failed."""
    # A node's own disk fails in mid-command, when its peers may be waiting for it.
    are_sound = transient_domain(error) in (Domain.SOURCE, Domain.STORE) and not isinstance(error, StorageError)
    return Nodes.STALE if are_sound else Nodes.BROKEN


class Transition:
    """One step of the engine, made on a copy of its state."""

    def __init__(self, state: State, now: float) -> None:
        self.state = copy(state)
        self.state.busy, self.state.backoff = dict(state.busy), dict(state.backoff)
        self.now = now
        self.effects: list[Effect] = []

    def apply(self, event: Event) -> None:
        """Updates the facts."""
        state = self.state
        if event.frees:
            del state.busy[event.frees]
            if state.backoff.get(event.frees, math.inf) <= self.now:  # or a failed commit has just made the nodes wait
                del state.backoff[event.frees]
        match event:
            case e.Inspected():
                self.inspected(event)
            case e.Submitted(batch):
                state.submitted = event
                if batch.range is None:
                    state.logged += (batch,)
                else:
                    state.unlogged = batch
            case e.Logged() if state.unlogged:
                state.logged, state.unlogged = (*state.logged, state.unlogged), None
            case e.Planned(plan) if state.nodes is Nodes.READY:
                batch = state.logged[state.applied]
                self.start(e.Train(plan, state.base, batch in state.overflowed))
                if batch.range is not None and state.submitted and state.submitted.batch is batch:
                    self.acknowledge()  # Spark plans the next batch while this one trains
            case e.Trained(trained) if state.nodes is Nodes.READY:
                state.trained += (trained,)
                if state.applied > state.furthest:
                    state.furthest, state.retries = state.applied, state.retries.after_success()
                    state.may_restart_in_place = True
                if trained.manifest.batch_rows.read:
                    state.last_data = self.now
            case e.SnapshotTaken(snapshot) if state.nodes is Nodes.READY:
                state.commit, state.trained = e.Commit(state.durable, state.trained, snapshot), ()
                state.commit_due = self.now + state.commit_every
            case e.Committed():
                self.committed(event)
            case e.Skipped():
                state.logged = tuple(each for each in state.logged if each.range is not None)
                state.furthest, state.retries = min(state.furthest, len(state.logged)), state.retries.after_success()
                self.acknowledge()
            case e.Overflowed() if state.nodes is Nodes.READY:
                state.overflowed += (state.logged[state.applied],)
                self.lose_state(Nodes.STALE)
            case e.Voided() if state.nodes is Nodes.READY:
                self.lose_state(Nodes.STALE)
            case e.Restored():
                state.nodes = Nodes.READY
                if not state.logged:
                    state.retries, state.may_restart_in_place = state.retries.after_success(), True
            case e.Failed(lane, error):
                self.failed(lane, error)
            case e.StopAsked(error, is_forced):
                self.stop(error, is_forced)
            case e.Validated() if state.mode is Mode.STARTING:
                self.start(e.Launch())
            case e.Launched() if state.mode is Mode.STARTING:
                self.start(e.Fence())
            case e.Fenced(head, backlog) if state.mode is Mode.STARTING:
                state.mode, state.durable, state.logged = Mode.RUNNING, head, backlog
            case e.SourceStarted():
                state.backoff.pop(Lane.SOURCE, None)
                if not state.has_started:
                    state.has_started, state.last_data = True, self.now
            case e.SourceEnded():
                state.source_has_ended = True
            case e.ScoringAsked():
                state.scoring = event
            case e.Scored(error) if error:
                self.lose_state(_nodes_after(error))
            case e.Closed():
                state.mode = Mode.STOPPED

    def inspected(self, seen: e.Inspected) -> None:
        state = self.state
        if state.mode is not Mode.RUNNING or not state.has_started:
            return
        state.publish_is_due = seen.publish_is_due and Lane.PUBLISH not in state.busy
        if not seen.nodes_are_alive and state.nodes is Nodes.READY and Lane.NODES not in state.busy:
            self.lose_state(Nodes.STALE)  # the restore finds out why
        timeout = state.settings.feed_timeout
        if timeout is None or self.now - state.last_data <= timeout + seen.input_allowance:
            return
        if state.logged or state.unlogged:
            state.commit_due = -math.inf
        elif Lane.SOURCE not in state.backoff:
            why = "" if seen.source_is_reachable else ", and the source cannot be reached"
            waited = f"No data came for {spell_duration(timeout)} (`feed_timeout`){why}"
            self.stop(FeedTimeout(f"{waited}. Everything before is committed."))

    def committed(self, event: e.Committed) -> None:
        state = self.state
        assert state.commit is not None
        batches, state.commit = state.commit.batches, None
        done, state.logged = state.logged[: len(batches)], state.logged[len(batches) :]
        state.durable = event.head
        state.furthest -= len(batches)
        state.overflowed = tuple(each for each in state.overflowed if each not in done)
        state.retries = state.retries.after_success(of_model=False)
        state.may_restart_in_place |= state.nodes is Nodes.READY
        self.effects.append(e.Report(event.head, batches, event.seconds))
        if state.submitted and state.submitted.batch in done:
            self.acknowledge()

    def failed(self, lane: Lane, error: BaseException) -> None:
        """Marks what has to be restarted, and either schedules that or ends the run."""
        state = self.state
        domain = None if lane is Lane.PUBLISH else transient_domain(error)  # the publisher has its own retries
        effect = state.busy.pop(lane).effect
        was_broken = state.nodes is Nodes.BROKEN
        if lane is Lane.CLOSE:
            state.mode = Mode.STOPPED
        elif lane is Lane.COMMIT and domain is not Domain.STORE:  # the snapshot went with its node
            state.commit = None
            state.backoff.pop(lane, None)
            self.lose_state(Nodes.BROKEN)
            lane = Lane.NODES
        elif lane is Lane.NODES and not isinstance(effect, e.Plan):
            self.lose_state(_nodes_after(error))
        if state.mode is not Mode.RUNNING:
            state.backoff[lane] = math.inf
            if domain is None or not state.has_started:
                self.stop(error)
            return
        if lane is Lane.NODES and was_broken and domain is Domain.CLUSTER:
            return  # one loss of the nodes fails both the commit and the batch beside it
        retries = state.retries.after_quiet(self.now, state.settings) if lane is Lane.SOURCE else state.retries
        outcome = retries.after_failure(error, self.now, state.settings) if state.has_started and domain else error
        if isinstance(outcome, BaseException):
            state.backoff[lane] = math.inf
            self.stop(outcome)
        else:
            state.retries, state.backoff[lane] = outcome, self.now + outcome.pause
            self.effects.append(e.ReportRetry(error, outcome.pause))

    def lose_state(self, nodes: Nodes) -> None:
        """Forgets what the nodes have learned since the last snapshot. The log has those batches."""
        self.state.trained = ()
        if self.state.nodes is not Nodes.BROKEN:
            self.state.nodes = nodes

    def stop(self, error: BaseException | None = None, is_forced: bool = False) -> None:
        state = self.state
        if state.mode in (Mode.CLOSING, Mode.STOPPED):
            return
        state.failure = state.failure or (None if isinstance(error, Halted) else error)
        if is_forced or isinstance(error, Superseded):
            self.close()
        elif state.mode in (Mode.STARTING, Mode.RUNNING):
            state.mode, state.deadline = Mode.DRAINING, self.now + GRACE_SECONDS
            self.effects.append(e.Interrupt(is_forced=False))

    def advance(self) -> None:
        """Starts every effect that may start."""
        state = self.state
        if self.now >= state.write_deadline:
            limit = spell_duration(state.write_limit)
            self.stop(CheckpointError(f"A write to the checkpoint has taken over {limit} (`stall_timeout`)."), True)
        if state.mode is Mode.STARTING and not state.busy:
            self.start(e.Validate())
        if state.mode is Mode.RUNNING and state.source_has_ended and not (state.logged or state.unlogged):
            self.stop()
        if state.mode is Mode.RUNNING:
            self.run()
        if state.mode is Mode.DRAINING:
            self.drain()
        if state.mode is Mode.PUBLISHING:
            self.publish_last()
        if state.mode in (Mode.CLOSING, Mode.STOPPED):
            self.refuse_callers()

    def run(self) -> None:
        state = self.state
        if self.is_free(Lane.SOURCE) and not (state.source_has_ended or state.submitted):
            self.start(e.RunSource())
        if state.unlogged and self.is_free(Lane.LOG):
            self.start(e.Log(state.unlogged))
        if state.commit and self.is_free(Lane.COMMIT):
            self.start(state.commit)
        if state.publish_is_due and self.is_free(Lane.PUBLISH):
            state.publish_is_due = False
            self.start(e.Publish())
        if state.has_started and self.is_free(Lane.NODES):
            self.use_nodes()

    def use_nodes(self) -> None:
        """Gives idle nodes their next task. All but training waits until the commit's outcome is known."""
        state = self.state
        effect: Effect | None = None
        if state.nodes is not Nodes.READY:
            relaunch = state.nodes is Nodes.BROKEN
            effect = e.Restore(state.durable, relaunch, in_place=relaunch and state.may_restart_in_place)
        elif state.trained and self.must_commit():
            effect = e.TakeSnapshot(state.durable, state.trained)
        elif state.scoring:
            effect = e.Score(state.durable, state.scoring.reply)
        elif state.applied < len(state.logged):
            self.start(e.Plan(state.logged[state.applied], state.base))
        if effect and not state.commit:
            self.start(effect)

    def must_commit(self) -> bool:
        state = self.state
        is_last = state.source_has_ended and state.applied == len(state.logged)
        is_awaited = bool(state.scoring) or any(each.range is None for each in state.logged[: state.applied])
        return self.now >= state.commit_due or is_last or is_awaited

    def drain(self) -> None:
        """Commits what has been trained. Nothing new is begun, and nothing is tried again."""
        state = self.state
        can_commit = Lane.COMMIT not in state.backoff
        if state.commit and can_commit and Lane.COMMIT not in state.busy:
            self.start(state.commit)
        if state.trained and can_commit and not (state.commit or Lane.NODES in state.busy):
            self.start(e.TakeSnapshot(state.durable, state.trained))
        if self.now < state.deadline and (Lane.NODES in state.busy or Lane.COMMIT in state.busy):
            return
        if state.publishes and state.has_started and isinstance(state.failure, FeedTimeout | None):
            state.mode, state.deadline = Mode.PUBLISHING, self.now + state.settings.stall_timeout
            state.publish_is_due = True
        else:
            self.close()

    def publish_last(self) -> None:
        """Publishes the durable model, after any publication that is under way."""
        state = self.state
        if self.now >= state.deadline or not (state.publish_is_due or Lane.PUBLISH in state.busy):
            self.close()
        elif state.publish_is_due and Lane.PUBLISH not in state.busy:
            state.publish_is_due = False
            self.start(e.Publish())
        elif state.scoring:
            if state.nodes is not Nodes.READY or state.applied or Lane.NODES in state.busy:
                self.close()  # the nodes do not hold the durable model, and it is too late to restore it
            else:
                self.start(e.Score(state.durable, state.scoring.reply))

    def close(self) -> None:
        self.state.mode, self.state.deadline = Mode.CLOSING, math.inf
        self.lose_state(Nodes.BROKEN)
        self.effects.append(e.Interrupt(is_forced=True))
        self.start(e.Close())

    def refuse_callers(self) -> None:
        state = self.state
        self.effects += (e.Reply(each.reply, is_refusal=True) for each in (state.submitted, state.scoring) if each)
        state.submitted = state.scoring = None

    def acknowledge(self) -> None:
        if submitted := self.state.submitted:
            self.effects.append(e.Reply(submitted.reply))
            self.state.submitted = None

    def is_free(self, lane: Lane) -> bool:
        return lane not in self.state.busy and self.state.backoff.get(lane, self.now) <= self.now

    def start(self, effect: Effect) -> None:
        assert effect.lane is not None
        assert effect.lane not in self.state.busy
        self.state.busy[effect.lane] = Task(effect, self.now)
        self.effects.append(effect)
        if isinstance(effect, e.Score):
            self.state.scoring = None
        elif isinstance(effect, e.Restore):
            self.state.nodes = Nodes.STALE  # if only the store fails, the new nodes are kept
            self.state.may_restart_in_place &= not effect.relaunch
