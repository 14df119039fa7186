"""Sends requests over kafka-python's connections, on the caller's thread and under the caller's deadline.

Its ready-made clients do not fit a monitor that runs for months. They wait for ever on a stalled TLS
handshake, leak a thread each time that they fail to start, and report a wrong password as a timeout.
"""

from __future__ import annotations

import socket
import ssl
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from kafka.errors import KafkaConnectionError, KafkaTimeoutError
from kafka.net.connection import KafkaConnection
from kafka.net.selector import NetworkSelector
from kafka.net.transport import KafkaSSLTransport, KafkaTCPTransport

from streamfit_connectors.kafka.credentials import Credentials

Address = tuple[str, int]


def parse_address(server: str) -> Address:
    host, _, port = server.rpartition("://")[2].rpartition(":")
    return host.strip("[]"), int(port)


class _KeepsLastWords:
    """A broker hangs up on refusing a login, and kafka-python drops bytes that arrive with an EOF."""

    def _sock_recv(self: Any) -> tuple[bytes, Exception | None]:
        data, error = super()._sock_recv()  # type: ignore[misc]
        return data, None if data else error


class _TcpTransport(_KeepsLastWords, KafkaTCPTransport):
    pass


class _TlsTransport(_KeepsLastWords, KafkaSSLTransport):
    pass


class Wire:
    """Keeps a connection to each broker that it has been asked to reach. `close` it after any error."""

    def __init__(self, credentials: Credentials) -> None:
        self._config = {
            "client_id": "streamfit",
            "receive_message_max_bytes": 256 << 20,
            **credentials.client_config(),
        }
        self._loop: Any = None
        self._sockets: list[socket.socket] = []
        self._connections: dict[Address, Any] = {}

    def send(self, address: Address, request: Any, deadline: float) -> Any:
        """Returns the response, or raises KafkaError or OSError. The deadline is on the monotonic clock."""
        if address not in self._connections:
            self._connections[address] = self._connect(address, deadline)
        connection = self._connections[address]
        return self._wait(lambda: connection.send_request(request, _left(deadline) * 1000), deadline)

    def close(self) -> None:
        """Drops every connection. The next `send` makes a new one."""
        for connection in self._connections.values():
            connection.close()
        if self._loop is not None:
            self._loop.close()
        for opened in self._sockets:
            opened.close()
        self._loop, self._sockets, self._connections = None, [], {}

    def _connect(self, address: Address, deadline: float) -> Any:
        opened = _dial(address, deadline)
        self._sockets.append(opened)
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        opened.setblocking(False)
        self._loop = self._loop or NetworkSelector()
        context: ssl.SSLContext | None = self._config.get("ssl_context")
        if context:
            transport: Any = _TlsTransport(self._loop, opened, host=address[0], ssl_context=context)
        else:
            transport = _TcpTransport(self._loop, opened, host=address[0])
        connection = KafkaConnection(self._loop, node_id=f"{address[0]}:{address[1]}", **self._config)

        async def log_in() -> None:
            await transport.handshake()
            connection.connection_made(transport)
            await connection.initialize(deadline)
            await connection

        try:
            self._wait(log_in, deadline)
        except BaseException:
            transport.close()
            raise
        return connection

    def _wait(self, start: Callable[[], Any], deadline: float) -> Any:
        future = self._loop.call_soon_with_future(start)
        self._loop.poll(_left(deadline) * 1000, future)
        if not future.is_done:
            raise KafkaTimeoutError("no answer")
        if future.exception is not None:
            raise future.exception
        return future.value


def _left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.001)


def _dial(address: Address, deadline: float) -> socket.socket:
    """Uses a thread, because a name look-up takes no timeout."""
    result: Future[socket.socket] = Future()

    def dial() -> None:
        try:
            result.set_result(socket.create_connection(address, _left(deadline)))
        except (OSError, UnicodeError) as error:
            result.set_exception(KafkaConnectionError(f"{address[0]}:{address[1]}: {error}"))

    threading.Thread(target=dial, name="streamfit-kafka-dial", daemon=True).start()
    try:
        return result.result(_left(deadline))
    except TimeoutError:
        result.add_done_callback(lambda late: None if late.exception() else late.result().close())
        raise KafkaTimeoutError(f"no connection to {address[0]}:{address[1]}") from None
