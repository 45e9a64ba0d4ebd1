"""Finds the loopback and private destinations that the owner's own settings name, which `"*"` does not cover."""

import asyncio
import contextlib
import re
from collections.abc import Iterable

from lever.auth.policy.egress_rules import HostPort, is_private_address, parse_host_port
from lever.common.limits.tool_install import LOOKUP_SECONDS
from lever.net.tunnel import TunnelQuota, is_local_address

HOST_PATTERN = r"(?:\[[0-9A-Fa-f:.]+\]|[\w.-]+)"
_URL = re.compile(
    rf"(?<![A-Za-z0-9])([A-Za-z][A-Za-z0-9]*)(?:\+\w+)?://(?:[^/\s]*@)?({HOST_PATTERN})(?::([^/\s,;?\"']*))?"
)
_DEFAULT_PORTS = {
    "http": 80,
    "ws": 80,
    "https": 443,
    "wss": 443,
    "ssh": 22,
    "postgres": 5432,
    "postgresql": 5432,
    "mysql": 3306,
    "mariadb": 3306,
    "redis": 6379,
    "rediss": 6379,
    "mongodb": 27017,
    "amqp": 5672,
    "bolt": 7687,
    "neo4j": 7687,
    "mssql": 1433,
    "sqlserver": 1433,
    "nats": 4222,
    "mqtt": 1883,
}


def get_default_port(scheme: str) -> int | None:
    return _DEFAULT_PORTS.get(scheme.lower())


def find_url_authorities(texts: Iterable[str]) -> list[str]:
    """Return HOST:PORT for each URL in `texts` whose port is given or follows from its scheme."""
    urls = (url for text in texts for url in _URL.findall(text))
    return [f"{host}:{number}" for scheme, host, port in urls if (number := port or get_default_port(scheme))]


async def list_private_routes(authorities: Iterable[str]) -> list[str]:
    """Return the `egress` entries for each HOST:PORT that is not public: the host, and the addresses of a name.

    A link-local address is never returned, since cloud metadata services use those.
    """
    targets = []
    for authority in dict.fromkeys(authorities):
        with contextlib.suppress(ValueError):
            targets.append(parse_host_port(authority))
    groups = await asyncio.gather(*map(_resolve_private_target, targets))
    return list(dict.fromkeys(str(target) for group in groups for target in group))


async def _resolve_private_target(target: HostPort) -> list[HostPort]:
    addresses = list(target.addresses)
    if not addresses:
        with contextlib.suppress(TimeoutError):
            addresses = await asyncio.wait_for(TunnelQuota().resolve_host(target.host), LOOKUP_SECONDS)
    private = [
        address
        for address in addresses
        if is_private_address(address, is_local_address) and not (address.is_link_local or address.is_unspecified)
    ]
    if not private:
        return []
    return [target] if target.addresses else [target, *(HostPort(str(address), target.port) for address in private)]
