"""Keeps secrets out of reprs and logs."""

import logging

# At DEBUG these write out every message that they send, logins and Spark options included.
_WIRE_LOGGERS = ("kafka.net.connection", "kafka.protocol.parser", "py4j.clientserver", "py4j.java_gateway")


class Secret(str):
    """A string that does not show in the repr of whatever holds it."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "'<hidden>'"


def silence_wire_logs() -> None:
    """Drops the debug output of the libraries that carry secrets, for the rest of the process."""
    for name in _WIRE_LOGGERS:
        logging.getLogger(name).addFilter(_is_above_debug)


def _is_above_debug(record: logging.LogRecord) -> bool:
    return record.levelno > logging.DEBUG
