"""Chooses the address at which a node listens. It never contacts another host."""

from __future__ import annotations

import ipaddress
import socket
from typing import TYPE_CHECKING

import psutil

from streamfit.protocol.errors import ConfigError

if TYPE_CHECKING:
    from pyspark import SparkContext


def own_address(known_to_spark: str, setting: str | None) -> str:
    """`setting` may be an interface or a network, which suit every host, or one host's name or address."""
    interfaces = {
        name: [each.address for each in addresses if each.family in (socket.AF_INET, socket.AF_INET6)]
        for name, addresses in psutil.net_if_addrs().items()
    }
    own = [address for addresses in interfaces.values() for address in addresses if "%" not in address]
    if setting in interfaces:
        candidates = [address for address in interfaces[setting] if address in own]
    elif setting and "/" in setting:
        candidates = [address for address in own if ipaddress.ip_address(address) in _network(setting)]
    else:
        candidates = _resolve(setting or known_to_spark)
    for address in sorted(candidates, key=lambda each: ":" in each):
        if _can_listen(address):
            return address
    wanted = f"`address` is {setting!r}" if setting else f"Spark knows this executor as {known_to_spark!r}"
    choices = ", ".join(f"{name} ({', '.join(found)})" for name, found in interfaces.items() if found)
    raise ConfigError(
        f"{wanted}, which gives no address of this host. Set `address` to an interface, a network such as "
        f'"10.0.0.0/8", or an address. This host has {choices}.'
    )


def driver_addresses(context: SparkContext, host: str | None = None) -> tuple[str, str]:
    """The name by which executors reach the driver, unless `host` gives another, and the address to listen at."""
    conf = context.getConf()
    host = host or str(conf.get("spark.driver.host"))
    return host, own_address(conf.get("spark.driver.bindAddress") or host, None)


def _network(text: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
    try:
        return ipaddress.ip_network(text, strict=False)
    except ValueError as error:
        raise ConfigError(f"`address`: {error}.") from None


def _resolve(name: str) -> list[str]:
    try:
        return [str(info[4][0]) for info in socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []


def reserve_port(host: str, port: int = 0) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ConfigError(f"Port {port} cannot be opened on {host}: {error}") from None


def _can_listen(address: str) -> bool:
    try:
        reserve_port(address).close()
    except ConfigError:
        return False
    return True
