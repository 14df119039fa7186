"""Serves `/metrics`, the probes and the status page. Every route only reads."""

from __future__ import annotations

import errno
import logging
import socket
import threading
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.registry import Collector

from streamfit.cluster.transport import host_and_port
from streamfit.config.settings import MetricsSettings
from streamfit.protocol.errors import ConfigError

log = logging.getLogger("streamfit")
USUAL_PORT = 9464
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'",
    "X-Content-Type-Options": "nosniff",
}


class Reply(NamedTuple):
    """A route's HTTP response."""

    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    status: int = 200


Routes = Mapping[str, Callable[[], Reply]]


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 30

    def do_GET(self) -> None:
        route = self.server.routes.get(self.path.partition("?")[0])
        reply = route() if route else Reply(b"There is no such page.\n", status=404)
        self.send_response(reply.status)
        for name, value in {"Content-Type": reply.content_type, "Content-Length": len(reply.body), **_HEADERS}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(reply.body)

    do_HEAD = do_GET

    def log_message(self, *_: Any) -> None:
        pass


class _Server(ThreadingHTTPServer):
    def __init__(self, host: str, port: int, routes: Routes) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.routes = routes
        super().__init__((host, port), _Handler)

    def server_bind(self) -> None:
        """HTTPServer's own looks the host's name up, which stalls where there is no DNS."""
        TCPServer.server_bind(self)

    def handle_error(self, *_: Any) -> None:
        log.debug("A request for metrics failed", exc_info=True)


class MetricsServer:
    """Serves `/metrics` and further routes on a thread of its own, from its creation until `stop`."""

    def __init__(self, settings: MetricsSettings, collector: Collector, routes: Routes | None = None) -> None:
        registry = CollectorRegistry()
        registry.register(collector)
        ProcessCollector(registry=registry)
        routes = {
            "/metrics": lambda: Reply(generate_latest(registry), "text/plain; version=0.0.4; charset=utf-8"),
            **(routes or {}),
        }
        port = USUAL_PORT if settings.port is None else settings.port
        try:
            self._server = _Server(settings.host, port, routes)
        except (OSError, UnicodeError, TypeError) as error:
            if settings.port is not None or getattr(error, "errno", None) != errno.EADDRINUSE:
                raise ConfigError(
                    f"Metrics cannot be served at {host_and_port(settings.host, port)}: {error}. "
                    "Change the metrics `host` or `port`; 0 picks a free one."
                ) from None
            self._server = _Server(settings.host, 0, routes)
            log.warning("Port %d is in use, so metrics are on port %d.", port, self._server.server_address[1])
        threading.Thread(target=self._server.serve_forever, args=(0.1,), name="streamfit-http", daemon=True).start()
        self.port = self._server.server_address[1]
        self.listens_everywhere = settings.host in ("0.0.0.0", "::")
        self.address = host_and_port(socket.gethostname() if self.listens_everywhere else settings.host, self.port)
        self.url = f"http://{self.address}/metrics"
        log.info("Metrics: %s", self.url)

    def stop(self) -> None:
        self._server.shutdown()
        self._server.server_close()
