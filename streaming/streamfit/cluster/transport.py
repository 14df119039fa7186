"""Arrow Flight between the driver, the tasks and the nodes. Every call carries the run's token.

Arguments are pickled, and are read only after the token has been checked. Replies are JSON or plain bytes, so a
caller unpickles nothing that a peer has not sealed.
"""

from __future__ import annotations

import hmac
import json
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from pyarrow import flight

_HEADER = "x-streamfit-token"
_BLOB = pa.schema([("bytes", pa.binary())])
_BLOB_CHUNK = 16 << 20
_SEAL_BYTES = 32

WireError = (pa.ArrowException, OSError)
Handlers = Mapping[str, Callable[..., Any]]


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@dataclass(frozen=True)
class Peer:
    host: str
    port: int
    token: str = field(repr=False)


class _TokenCheck(flight.ServerMiddlewareFactory):
    def __init__(self, token: str) -> None:
        self._token = token.encode()

    def start_call(self, info: Any, headers: Mapping[str, list[str]]) -> None:
        if not any(hmac.compare_digest(shown.encode(), self._token) for shown in headers.get(_HEADER, ())):
            raise flight.FlightUnauthenticatedError("the run's token is required")


class Server(flight.FlightServerBase):
    """Serves from the moment that it is made."""

    def __init__(self, host: str, token: str, handlers: Handlers, port: int = 0) -> None:
        self._handlers = handlers
        super().__init__(f"grpc://{host_and_port(host, port)}", middleware={"token": _TokenCheck(token)})

    def do_action(self, context: Any, action: Any) -> list[bytes]:
        return [json.dumps(self._handlers[action.type](**pickle.loads(action.body))).encode()]

    def do_put(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
        name, arguments = pickle.loads(descriptor.command)
        self._handlers[name]([chunk.data for chunk in reader], **arguments)

    def do_get(self, context: Any, ticket: Any) -> Any:
        name, arguments = pickle.loads(ticket.ticket)
        return flight.GeneratorStream(_BLOB, to_batches(self._handlers[name](**arguments)))


class Client:
    """May be shared between threads. Each call ends within its timeout."""

    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        # Nodes are in the same cluster, so a proxy named in the environment is not for them.
        options = [("grpc.enable_http_proxy", 0)]
        self._client = flight.connect(f"grpc://{host_and_port(peer.host, peer.port)}", generic_options=options)

    def call(self, name: str, timeout: float, /, **arguments: Any) -> Any:
        action = flight.Action(name, pickle.dumps(arguments))
        (reply,) = self._client.do_action(action, self._options(timeout))
        return json.loads(reply.body.to_pybytes())

    def put(self, name: str, timeout: float, batches: list[pa.RecordBatch], /, **arguments: Any) -> None:
        descriptor = flight.FlightDescriptor.for_command(pickle.dumps((name, arguments)))
        writer, _ = self._client.do_put(descriptor, batches[0].schema, self._options(timeout))
        with writer:
            for batch in batches:
                writer.write_batch(batch)

    def get(self, name: str, timeout: float, /, **arguments: Any) -> bytes:
        ticket = flight.Ticket(pickle.dumps((name, arguments)))
        return to_bytes([chunk.data for chunk in self._client.do_get(ticket, self._options(timeout))])

    def close(self) -> None:
        self._client.close()

    def _options(self, timeout: float) -> Any:
        return flight.FlightCallOptions(timeout=timeout, headers=[(_HEADER.encode(), self.peer.token.encode())])


def sign(value: Any, key: bytes) -> bytes:
    """For a reply that must be pickled. `key` is not the token, which a caller shows to whoever holds the port."""
    from pyspark import cloudpickle

    data = cloudpickle.dumps(value)
    return hmac.digest(key, data, "sha256") + data


def verify(reply: bytes, key: bytes) -> Any:
    data = memoryview(reply)[_SEAL_BYTES:]
    if not hmac.compare_digest(reply[:_SEAL_BYTES], hmac.digest(key, data, "sha256")):
        raise ConnectionError("The reply is not from a node of this run.")
    return pickle.loads(data)


def to_batches(data: bytes) -> Iterator[pa.RecordBatch]:
    whole = pa.py_buffer(data)
    for start in range(0, max(len(data), 1), _BLOB_CHUNK):
        piece = whole.slice(start, min(_BLOB_CHUNK, len(data) - start))
        offsets = pa.array([0, piece.size], pa.int32()).buffers()[1]
        yield pa.record_batch([pa.Array.from_buffers(pa.binary(), 1, [None, offsets, piece])], _BLOB)


def to_bytes(batches: list[pa.RecordBatch]) -> bytes:
    return b"".join(batch.column(0)[0].as_buffer() for batch in batches)
