"""Gives each id a row of a table, by counts of rows alone. It needs no TensorFlow.

What it decides depends only on which ids each step holds. So it is the same on every node, for any number of nodes,
and however the steps are grouped into calls.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from streamfit.layers.id_index import NO_ID, IdIndex

NOTHING, DEFAULT, FIRST_ROW = 0, 1, 2
"""The row for padding, the row that ids share until they are admitted, and the first that belongs to one id."""
_ID, _SEEN, _COUNT = range(3)
_CLOCK, _SWEPT, _ADMITTED, _EVICTED, _EXPIRED = range(5)
_EVICTED_AT_ONCE = 8
"""A full table frees one part in this many, as choosing them takes a pass over all."""
_SWEEPS_PER_EXPIRY = 8
_IDS_AT_ONCE = 1 << 16


class Sighting(NamedTuple):
    """The outcome of some steps."""

    rows: np.ndarray
    """One for each id. It is negative in the step that admits the id, which must be scored as one that has none."""
    freed: dict[int, np.ndarray]
    """The rows that are to be reset before a step, by that step's index."""


class _Region:
    """A range of places, which are handed out lowest first."""

    def __init__(self, start: int, size: int) -> None:
        self.start, self.size = start, size
        self.top = start
        """No place from here on is in use."""
        self._holes = np.empty(0, np.int64)

    @property
    def used(self) -> int:
        return self.top - self.start - len(self._holes)

    @property
    def free(self) -> int:
        return self.size - self.used

    def take(self, count: int) -> np.ndarray:
        holes, self._holes = self._holes[:count], self._holes[count:]
        unused = np.arange(self.top, self.top + count - len(holes))
        self.top += len(unused)
        return np.concatenate([holes, unused])

    def release(self, places: np.ndarray) -> None:
        self._holes = np.sort(np.concatenate([self._holes, places]))

    def survey(self, seen: np.ndarray) -> None:
        used = np.flatnonzero(seen[self.start : self.start + self.size])
        self.top = self.start + int(used.max(initial=-1)) + 1
        self._holes = self.start + np.flatnonzero(seen[self.start : self.top] == 0)


class _Plan:
    """What some steps would do to the ids that have no row, if there were room."""

    def __init__(self, known: IdMap, ids: np.ndarray, steps: np.ndarray, places: np.ndarray) -> None:
        self.uses = np.flatnonzero(((places == NOTHING) & (ids != NO_ID)) | (places >= known.waiting.start))
        self.ids, self.which = np.unique(ids[self.uses], return_inverse=True)
        self.steps = steps[self.uses]
        self.places = np.zeros(len(self.ids), np.int64)
        self.places[self.which] = places[self.uses]
        self.never = int(steps[-1]) + 1
        self.arrivals = np.full(len(self.ids), self.never)
        np.minimum.at(self.arrivals, self.which, self.steps)
        self.admissions = self.arrivals
        """The step in which each id has been seen often enough."""
        if known.min_count > 1:
            uses = np.bincount(self.which, minlength=len(self.ids))
            wanted = np.maximum(known.min_count - known.entries[self.places, _COUNT], 1)
            in_order = np.sort(self.which * self.never + self.steps) % self.never
            last = np.cumsum(uses) - uses + np.minimum(wanted, uses) - 1
            self.admissions = np.where(wanted <= uses, in_order[last], self.never)
        is_new = (self.places == NOTHING) & (known.min_count > 1)
        self.arrivals = np.where(is_new, self.arrivals, self.never)
        """The step in which each id joins those that wait."""

    def queue(self, events: np.ndarray) -> np.ndarray:
        """The ids to which something happens, in the order of the steps and then of the ids."""
        chosen = np.flatnonzero(events < self.never)
        return chosen[np.argsort(events[chosen].astype(np.uint16), kind="stable")]


class IdMap:
    """Admits an id after `min_count` sightings, and frees its row when it expires or the table is full.

    `entries` and `counters` are all of its state. An entry is an id, the rows that had passed when it was last seen,
    and its sightings. The first ones belong to the table's rows, and any others to ids that wait to be admitted.
    """

    def __init__(self, capacity: int, min_count: int = 1, expire_after: int | None = None) -> None:
        self.capacity, self.min_count, self.expire_after = capacity, min_count, expire_after
        self.admitted = _Region(FIRST_ROW, capacity)
        self.waiting = _Region(FIRST_ROW + capacity, capacity if min_count > 1 else 0)
        self.entries = np.zeros((self.waiting.start + self.waiting.size, 3), np.int64)
        self.entries[:, _ID] = NO_ID
        self.counters = np.zeros(5, np.int64)
        self.unsaved = np.zeros(len(self.entries), bool)
        """Marks the entries that change."""
        self._ids, self._seen, self._counts = self.entries.T
        self._index = IdIndex(self._ids)

    def reindex(self) -> None:
        """Follows a change of `entries` from outside."""
        self._index.rebuild()
        for region in (self.admitted, self.waiting):
            region.survey(self._seen)

    def adopt(self, entries: np.ndarray, counters: np.ndarray, capacity: int) -> np.ndarray:
        """Takes the state of a map of that capacity, and returns each row's place in it, or -1.

        If there is not room for all, the ids that an eviction would spare stay.
        """
        earlier = np.full(len(self.entries), -1)
        earlier[:FIRST_ROW], self.counters[:] = range(FIRST_ROW), counters
        spans = (FIRST_ROW, FIRST_ROW + capacity), (FIRST_ROW + capacity, len(entries))
        for region, (start, end) in zip((self.admitted, self.waiting), spans, strict=True):
            places = np.arange(start, end)
            if len(places) > region.size:
                used = places[entries[places, _SEEN] > 0]
                worth = entries[used, _COUNT] / (counters[_CLOCK] + 1 - entries[used, _SEEN])
                places = np.sort(used[np.argsort(-worth, kind="stable")[: region.size]])
                self.counters[_EVICTED] += (len(used) - len(places)) * (region is self.admitted)
            earlier[region.start : region.start + len(places)] = places
        self.entries[earlier >= 0] = entries[earlier[earlier >= 0]]
        self.reindex()
        return earlier[: self.waiting.start]

    def totals(self) -> dict[str, int]:
        counts = {"admissions": _ADMITTED, "evictions": _EVICTED, "expirations": _EXPIRED}
        totals = {name: int(self.counters[place]) for name, place in counts.items()}
        return {"size": self.admitted.used, "capacity": self.capacity, **totals}

    def contents(self) -> tuple[np.ndarray, np.ndarray]:
        """The ids that have rows, and those rows."""
        rows = np.flatnonzero(self._seen[: self.admitted.top])
        return self._ids[rows], rows.astype(np.int32)

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Returns the rows, and changes nothing."""
        places = self._index.find(ids.ravel()).reshape(ids.shape)
        has_row = (places >= FIRST_ROW) & (places < self.waiting.start)
        return np.where(has_row, places, np.where(ids == NO_ID, NOTHING, DEFAULT)).astype(np.int32)

    def sight(self, ids: np.ndarray, id_counts: np.ndarray, row_counts: np.ndarray) -> Sighting:
        """Takes the ids of some steps end to end, and how many ids and rows each step has."""
        edges = np.concatenate([[0], np.cumsum(id_counts)])
        clocks = self.counters[_CLOCK] + np.concatenate([[0], np.cumsum(row_counts)])
        outcome, step = Sighting(np.empty(len(ids), np.int32), {}), 0
        while step < len(id_counts):
            freed = [self._expire()]
            past = self._reach(step, edges, clocks)
            steps = np.repeat(np.arange(past - step), id_counts[step:past])
            made, rows = self._advance(ids[edges[step] : edges[past]], steps, clocks[step + 1 : past + 1], freed)
            outcome.rows[edges[step] : edges[step + made]] = rows
            if any(map(len, freed)):
                outcome.freed[step] = np.concatenate(freed)
            step += made
            self.counters[_CLOCK] = clocks[step]
        return outcome

    def _reach(self, step: int, edges: np.ndarray, clocks: np.ndarray) -> int:
        """Where the steps end that are planned together. Much of a long plan would be lost at the next eviction."""
        past = int(np.searchsorted(edges, edges[step] + min(_IDS_AT_ONCE, 4 * self.capacity), side="right")) - 1
        if self.expire_after:
            past = min(past, int(np.searchsorted(clocks, self.counters[_SWEPT] + self._sweep_rows)))
        return min(max(past, step + 1), step + np.iinfo(np.uint16).max - 1, len(edges) - 1)

    def _advance(
        self, ids: np.ndarray, steps: np.ndarray, clocks: np.ndarray, freed: list[np.ndarray]
    ) -> tuple[int, np.ndarray]:
        """Makes the steps for which there is room, or else room for the first. Returns their number and rows."""
        if not len(ids):
            return len(clocks), ids
        places = self._index.find(ids)
        plan = _Plan(self, ids, steps, places)
        demands = ((self.waiting, plan.arrivals), (self.admitted, plan.admissions))
        queues, made = [plan.queue(events) for _, events in demands], len(clocks)
        for (region, events), queue in zip(demands, queues, strict=True):
            made = min(made, int(events[queue[region.free]])) if len(queue) > region.free else made
        if not made:
            for region, events in demands:
                evicted = self._evict(region, int(np.count_nonzero(events == 0)) - region.free, places[steps == 0])
                freed += [evicted] if region is self.admitted else []
            made = 1
        arriving, admitted = (
            queue[: min(int(np.searchsorted(events[queue], made)), region.free)]
            for (region, events), queue in zip(demands, queues, strict=True)
        )
        count = int(np.searchsorted(steps, made))
        return made, self._apply(plan, arriving, admitted, places[:count], clocks[steps[:count]])

    def _apply(
        self, plan: _Plan, arriving: np.ndarray, admitted: np.ndarray, places: np.ndarray, clocks: np.ndarray
    ) -> np.ndarray:
        plan.places[arriving] = self.waiting.take(len(arriving))
        left, new = plan.places[admitted], self.admitted.take(len(admitted))
        self._counts[new] = self._counts[left]
        self._ids[plan.places[arriving]] = plan.ids[arriving]
        # The place that an id has waited in stays taken until an eviction, which finds it first.
        self.entries[left[left != NOTHING]] = NO_ID, 1, 0
        self._ids[new], plan.places[admitted] = plan.ids[admitted], new
        self._index.add(plan.places[np.union1d(arriving, admitted)] if len(arriving) else new)
        self.counters[_ADMITTED] += len(new)

        made = int(np.searchsorted(plan.uses, len(places)))
        uses, which, steps = plan.uses[:made], plan.which[:made], plan.steps[:made]
        places[uses] = plan.places[which]
        self._seen[places] = clocks  # the last of several stays
        np.add.at(self._counts, places, 1)
        self._seen[NOTHING] = self._counts[NOTHING] = 0
        self.unsaved[places] = self.unsaved[left] = True

        since = np.full(len(plan.ids), plan.never)
        since[admitted] = plan.admissions[admitted]
        since, rows = since[which], places[uses]
        places[uses] = np.where(steps < since, DEFAULT, np.where(steps == since, -rows, rows))
        return places

    def _evict(self, region: _Region, wanted: int, in_use: np.ndarray) -> np.ndarray:
        """Frees the places whose ids have the fewest sightings for the time since the last."""
        if wanted <= 0:
            return np.empty(0, np.int64)
        _, seen, counts = self.entries[region.start : region.top].T
        worth = counts / (self.counters[_CLOCK] + 1 - seen)
        worth[seen == 0] = np.inf
        worth[in_use[(in_use >= region.start) & (in_use < region.top)] - region.start] = np.inf
        count = min(max(wanted, region.size // _EVICTED_AT_ONCE), int(np.count_nonzero(worth < np.inf)))
        if not count:
            return np.empty(0, np.int64)
        bar = np.partition(worth, count - 1)[count - 1]  # which of its ties come first varies with the processor
        below = np.flatnonzero(worth < bar)
        places = region.start + np.concatenate([below, np.flatnonzero(worth == bar)[: count - len(below)]])
        return self._release(region, places, _EVICTED)

    @property
    def _sweep_rows(self) -> int:
        return max((self.expire_after or 0) // _SWEEPS_PER_EXPIRY, 1)

    def _expire(self) -> np.ndarray:
        clock = self.counters[_CLOCK]
        if not self.expire_after or clock < self.counters[_SWEPT] + self._sweep_rows:
            return np.empty(0, np.int64)
        self.counters[_SWEPT] = clock
        for region in (self.waiting, self.admitted):
            seen = self._seen[region.start : region.top]
            stale = region.start + np.flatnonzero((seen > 0) & (seen <= clock - self.expire_after))
            self._release(region, stale, _EXPIRED)
        return stale

    def _release(self, region: _Region, places: np.ndarray, counter: int) -> np.ndarray:
        self.entries[places] = NO_ID, 0, 0
        self.unsaved[places] = True
        region.release(places)
        self.counters[counter] += len(places) * (region is self.admitted)
        return places
