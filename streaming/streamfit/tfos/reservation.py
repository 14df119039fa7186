"""Stops a streaming program from outside."""

from __future__ import annotations

import os
from typing import Any

from pyarrow import flight

from streamfit.cluster import transport
from streamfit.protocol.errors import ClusterError, ConfigError
from streamfit.protocol.messages import R, Request
from streamfit.tfos.messages import ListNodes, RequestStop

TFOS_SERVER_HOST = "TFOS_SERVER_HOST"
TFOS_SERVER_PORT = "TFOS_SERVER_PORT"
TOKEN_VARIABLE = "STREAMFIT_TOKEN"

own_tokens: dict[tuple[str, int], str] = {}
"""Of the clusters that this process drives, by address."""


class Client:
    """Calls the driver at `cluster.cluster_meta["server_addr"]`. Another process needs its STREAMFIT_TOKEN."""

    def __init__(self, server_addr: tuple[str, int]) -> None:
        host, port = self.server_addr = (server_addr[0], int(server_addr[1]))
        token = own_tokens.get(self.server_addr) or os.environ.get(TOKEN_VARIABLE)
        if not token:
            raise ConfigError(f"Set {TOKEN_VARIABLE} to the value that the driver was started with.")
        self._client = transport.Client(transport.Peer(host, port, token))

    def request_stop(self) -> str:
        """The stream ends after its batch in hand, and `cluster.shutdown` returns."""
        self._call(RequestStop())
        return "OK"

    def get_reservations(self) -> list[dict[str, Any]]:
        return [vars(each) for each in self._call(ListNodes())]

    await_reservations = get_reservations

    def close(self) -> None:
        self._client.close()

    def _call(self, request: Request[R]) -> R:
        place = transport.host_and_port(*self.server_addr)
        try:
            return self._client.call(request)
        except flight.FlightUnauthenticatedError:
            raise ConfigError(f"The driver at {place} was started with another {TOKEN_VARIABLE}.") from None
        except transport.WireError as error:
            raise ClusterError(f"No driver answers at {place}: {error}") from None
