"""Serves `/metrics`."""

from __future__ import annotations

import errno
import logging
import socket

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.registry import Collector

from streamfit.config.settings import MetricsSettings
from streamfit.errors import ConfigError
from streamfit.wire import host_and_port

log = logging.getLogger("streamfit")
USUAL_PORT = 9464


class MetricsServer:
    def __init__(self, settings: MetricsSettings, collector: Collector) -> None:
        registry = CollectorRegistry()
        registry.register(collector)
        ProcessCollector(registry=registry)
        port = USUAL_PORT if settings.port is None else settings.port
        try:
            self._server, _ = start_http_server(port, settings.host, registry)
        except (OSError, UnicodeError) as error:
            if settings.port is not None or getattr(error, "errno", None) != errno.EADDRINUSE:
                raise ConfigError(
                    f"Metrics cannot be served at {host_and_port(settings.host, port)}: {error}. "
                    "Change the metrics `host` or `port`; 0 picks a free one."
                ) from None
            self._server, _ = start_http_server(0, settings.host, registry)
            log.warning("Port %d is in use, so metrics are on port %d.", port, self._server.server_port)
        host = socket.gethostname() if settings.host in ("0.0.0.0", "::") else settings.host
        self.url = f"http://{host_and_port(host, self._server.server_port)}/metrics"
        log.info("Metrics: %s", self.url)

    def stop(self) -> None:
        self._server.shutdown()
        self._server.server_close()
