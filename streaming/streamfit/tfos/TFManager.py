"""The queues between a feed and the user's function. Start one yourself to test a function without Spark."""

from __future__ import annotations

import hmac
import queue
import uuid
from collections.abc import Iterable
from typing import Any
from weakref import WeakValueDictionary

from streamfit.tfos.node.inbox import Inbox, Results

_started: WeakValueDictionary[str, TFManager] = WeakValueDictionary()


class TFManager:
    """Lives in one process, and opens no port."""

    def __init__(self, authkey: bytes = b"", queues: Iterable[str] = ("input", "output", "error")) -> None:
        self.address = uuid.uuid4().hex
        self._authkey = authkey
        self._values: dict[str, Any] = {"state": "running"}
        results = Results()
        plain = {"output": results, "error": queue.Queue(), "control": queue.Queue()}
        self._queues = {name: plain[name] if name in plain else Inbox(results) for name in queues}

    def get_queue(self, qname: str) -> Any:
        if qname not in self._queues:
            raise KeyError(f"There is no queue {qname!r}, only {', '.join(self._queues)}.")
        return self._queues[qname]

    def get(self, key: str) -> Any:
        return self._values[key]

    def set(self, key: str, value: Any) -> None:
        self._values[key] = value

    def shutdown(self) -> None:
        _started.pop(self.address, None)


def start(authkey: bytes, queues: Iterable[str], mode: str = "local") -> TFManager:
    manager = TFManager(authkey, queues)
    _started[manager.address] = manager
    return manager


def connect(address: str, authkey: bytes) -> TFManager:
    manager = _started.get(address)
    if manager is None or not hmac.compare_digest(manager._authkey, authkey):
        raise ConnectionError("This process has started no TFManager with that address and key.")
    return manager
