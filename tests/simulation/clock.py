"""A virtual clock, and threads that run on it. A thread is a generator that yields a pause or a `Signal`."""

import heapq
import itertools


class Signal:
    """What a thread can wait for. It stands in for a Future."""

    def __init__(self):
        self.is_set = False
        self.value = None
        self.waiters = []

    def set(self, value=None):
        """Wakes the waiters, in which an exception is raised. Only the first call counts."""
        if not self.is_set:
            self.is_set, self.value = True, value
            for wake in self.waiters:
                wake()

    def __repr__(self):
        return "reply"


class Clock:
    """Calls actions in the order of their times."""

    def __init__(self):
        self.now = 0.0
        self._due = []
        self._order = itertools.count()

    def at(self, time, process, action, *arguments):
        heapq.heappush(self._due, (time, next(self._order), process, action, arguments))

    def tick(self):
        """Calls the next action, and returns False if there is none."""
        while self._due:
            time, _, process, action, arguments = heapq.heappop(self._due)
            if process.has_crashed:
                continue
            if time < process.frozen_until:
                self.at(process.frozen_until, process, action, *arguments)
                continue
            self.now = time
            action(*arguments)
            return True
        return False


class Process:
    """Threads that crash together and freeze together."""

    def __init__(self, clock):
        self.clock = clock
        self.has_crashed = False
        self.frozen_until = 0.0

    def after(self, seconds, action, *arguments):
        self.clock.at(self.clock.now + seconds, self, action, *arguments)

    def resume(self, thread, signal=None):
        """Runs a thread up to its next wait."""
        value = signal and signal.value
        try:
            wait = thread.throw(value) if isinstance(value, Exception) else thread.send(value)
        except StopIteration:
            return
        if not isinstance(wait, Signal):
            self.clock.at(self.clock.now + wait, self, self.resume, thread)
        elif wait.is_set:
            self.after(0, self.resume, thread, wait)
        else:
            wait.waiters.append(lambda: self.after(0, self.resume, thread, wait))
