"""The two steps of stopping: no new work, and then no more waiting for the work in hand."""

from __future__ import annotations

import threading


class Halted(Exception):
    """Work was given up because the service is stopping. It is no failure."""


class Halt:
    def __init__(self) -> None:
        self.asked = threading.Event()
        self.forced = threading.Event()

    def sleep(self, seconds: float) -> None:
        if self.asked.wait(seconds):
            raise Halted

    def raise_if_forced(self) -> None:
        if self.forced.is_set():
            raise Halted
