"""The tools and ops that the owner can mention to an agent with `@`. A mention grants nothing."""

from collections.abc import Sequence
from typing import Any

from lever.common.errors import LeverError
from lever.config.yaml_nodes import format_suggestion
from lever.protocol import jsonrpc
from lever.protocol.mcp.aggregate_names import CALL
from lever.proxy.routing.catalog import AgentCatalog, CatalogEntry
from lever.upstream.mcp.listing import OpDefinition


def list_mentionable_tools(catalog: AgentCatalog) -> list[dict[str, Any]]:
    tools: dict[str, list[dict[str, str]]] = {}
    for entry in catalog.entries.values():
        if isinstance(op := entry.source, OpDefinition):
            description = jsonrpc.decode_field(jsonrpc.decode_fields(op.definition), "description")
            op_summary = {"name": op.name, "description": description if isinstance(description, str) else ""}
            tools.setdefault(entry.tool, []).append(op_summary)
    return [{"name": name, "ops": ops} for name, ops in tools.items()]


def resolve_mentions(agent: str, catalog: AgentCatalog, mentions: Sequence[str]) -> dict[str, list[CatalogEntry]]:
    """Return the ops that each of `mentions` refers to."""
    entries_by_mention: dict[str, list[CatalogEntry]] = {}
    for entry in catalog.entries.values():
        if isinstance(entry.source, OpDefinition):
            entries_by_mention.setdefault(entry.tool, []).append(entry)
            entries_by_mention[f"{entry.tool}.{entry.source.name}"] = [entry]
    for mention in mentions:
        if mention not in entries_by_mention:
            raise LeverError(
                f"{agent} has no tool or op {mention!r}",
                format_suggestion(mention, entries_by_mention, "tools and ops"),
            )
    return {mention: entries_by_mention[mention] for mention in mentions}


def format_mentions(mentioned: dict[str, list[CatalogEntry]], is_routed: bool) -> str:
    """Describe the mentions for the LLM. A routed agent has one server, `lever`; any other has one per tool."""
    lines = []
    for mention, entries in mentioned.items():
        names = ", ".join(f"`{entry.name if is_routed else entry.source.name}`" for entry in entries)
        lines.append(f"@{mention} means {names} on the MCP server `{'lever' if is_routed else entries[0].tool}`.")
    if lines:
        lines.append("Use what the user mentions." + f" If your list lacks one, use {CALL}." * is_routed)
    return "\n".join(lines)
