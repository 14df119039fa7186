"""Runs a kafka-python client under a deadline, and cleans up after it.

On their own, its clients wait for ever on a stalled TLS handshake or name look-up, leave a thread behind when they
fail to start, and report a wrong password as a timeout.
"""

from __future__ import annotations

import logging
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, TypeVar

from kafka.errors import KafkaConnectionError, KafkaError, KafkaTimeoutError
from kafka.net.transport import KafkaSSLTransport, KafkaTCPTransport

T = TypeVar("T")


class TimedClient:
    """A KafkaAdminClient or KafkaConsumer that connects when first used, and again after any failure."""

    def __init__(self, kind: Any, bootstrap_servers: list[str], **config: Any) -> None:
        self._kind, self._config = kind, config
        self._servers = deque(bootstrap_servers)
        self._client: Any = None
        self._network: Future[Any] = Future()

    def run(self, action: Callable[[Any], T], deadline: float) -> T:
        """Returns `action(client)`, or raises KafkaTimeoutError at the deadline, which is on the monotonic clock."""
        try:
            # Half the time, so that one silent bootstrap server leaves some for the next.
            client = self._client = self._client or self._connect((time.monotonic() + deadline) / 2)
            return _wait(lambda: action(client), Future(), deadline)
        except BaseException:
            self.close()
            self._servers.rotate(-1)
            raise

    def close(self) -> None:
        """Ends the client's thread, its sockets and any call that it is stuck in. Does not wait for that."""
        self._network.add_done_callback(lambda opened: _start(lambda: _close(opened.result())))
        self._client, self._network = None, Future()

    def _connect(self, deadline: float) -> Any:
        network, name = self._network, f"streamfit-{uuid.uuid4().hex[:8]}"

        def open_network(**config: Any) -> Any:
            # The `kafka_client` option gives us something to close even if the constructor never returns.
            network.set_result(self._kind.DEFAULT_CONFIG["kafka_client"](**config))
            return network.result()

        config = self._config | {"bootstrap_servers": self._servers[0], "client_id": name, "kafka_client": open_network}
        watcher = _FailureWatcher(name)
        logging.getLogger("kafka").addHandler(watcher)
        try:
            return _wait(lambda: self._kind(**config), watcher.result, deadline)
        finally:
            logging.getLogger("kafka").removeHandler(watcher)


class _FailureWatcher(logging.Handler):
    """Fails `result` with the first error of one client. Only the log says why a client cannot connect."""

    def __init__(self, client_id: str) -> None:
        super().__init__(logging.ERROR)
        self.addFilter(lambda record: (record.threadName or "").endswith(client_id))
        self.result: Future[Any] = Future()

    def emit(self, record: logging.LogRecord) -> None:
        for error in record.args or ():
            if isinstance(error, Exception):
                with suppress(InvalidStateError):
                    self.result.set_exception(error if isinstance(error, KafkaError) else KafkaConnectionError(error))


def _wait(call: Callable[[], T], result: Future[T], deadline: float) -> T:
    def work() -> None:
        with suppress(InvalidStateError):
            try:
                result.set_result(call())
            except Exception as error:
                result.set_exception(error)

    _start(work)
    try:
        return result.result(deadline - time.monotonic())
    except TimeoutError:
        raise KafkaTimeoutError("no answer") from None


def _start(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="streamfit-kafka", daemon=True).start()


def _close(network: Any) -> None:
    try:
        network.close()
    except Exception:  # its own thread was closing a connection too; a second call finishes the rest
        network.close()


def _keep_last_bytes(receive: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def patched(transport: Any) -> tuple[bytes, Exception | None]:
        data, error = receive(transport)
        return data, None if data else error

    return patched


# Our one use of a private name. A broker refuses a login and hangs up at once, and kafka-python 3.0 drops bytes that
# arrive with an EOF. Without this, a wrong password looks like an outage and is retried for ever.
for _transport in (KafkaTCPTransport, KafkaSSLTransport):
    _transport._sock_recv = _keep_last_bytes(_transport._sock_recv)
