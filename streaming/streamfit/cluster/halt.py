"""The two steps of stopping: no new work, and then no more waiting for the work in hand."""

from __future__ import annotations

import logging
import threading


class Halted(Exception):
    """Work was given up because the service is stopping. It is no failure."""


def hide_from_py4j() -> None:
    """A batch is refused by raising through Spark's callback, which Py4J would log as an error."""
    for name in ("py4j.clientserver", "py4j.java_gateway"):
        logging.getLogger(name).addFilter(_is_no_halt)


def _is_no_halt(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], Halted))


class Halt:
    """The two requests to stop. `asked` lets the work in hand finish, and `forced` does not."""

    def __init__(self) -> None:
        self.asked = threading.Event()
        self.forced = threading.Event()

    def sleep(self, seconds: float) -> None:
        if self.asked.wait(seconds):
            raise Halted

    def raise_if_forced(self) -> None:
        if self.forced.is_set():
            raise Halted
