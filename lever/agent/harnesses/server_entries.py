"""Merges lever's entries into a harness's table of MCP servers, in any file format.

An entry is lever's if its URL has the form of a gateway URL; no other is changed or removed. Entries for another
agent's gateway are replaced too, because a harness that reached two gateways would hold the grants of both.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from lever.protocol.gateway_url import is_gateway_url


@dataclass(frozen=True, slots=True)
class MergeResult:
    registered: list[str]
    removed: list[str]
    conflicting: list[str]  # desired, but the user has a server of the same name


def merge_servers(servers: dict[str, object], desired: Mapping[str, Mapping[str, object]]) -> MergeResult:
    """Replace lever's entries in `servers` with `desired`, preserving the user's additions and changes to them."""
    lever_entries = {
        name: entry
        for name, entry in servers.items()
        if isinstance(entry, dict) and isinstance(url := entry.get("url"), str) and is_gateway_url(url)
    }
    merged = MergeResult(
        registered=[name for name in desired if name in lever_entries or name not in servers],
        removed=[name for name in lever_entries if name not in desired],
        conflicting=[name for name in desired if name in servers and name not in lever_entries],
    )
    for name in merged.removed:
        del servers[name]
    for name in merged.registered:
        servers[name] = {**desired[name], **lever_entries.get(name, {}), "url": desired[name]["url"]}
    return merged
