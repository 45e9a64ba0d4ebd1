"""The definitions that await the owner's approval, and their differences from the approved ones."""

from collections.abc import Iterable, Sequence
from typing import Any

from lever.common.limits.catalog import MAX_WARNED_OPS
from lever.config.schema import ToolConfig
from lever.gate.catalog.approved_definitions import METHOD_OPS, ApprovedDefinitions, ListedDefinition
from lever.gate.catalog.definitions import Definition, diff_definitions
from lever.upstream.mcp.listing import ToolListing

AgentListings = Sequence[tuple[str, ToolListing]]  # each with its agent, as in `ListedDefinition`


def list_method_ops(listing: ToolListing) -> list[str]:
    """Return those of `resources/read` and `prompts/get` that the server supports."""
    return [op for op in METHOD_OPS if op.partition("/")[0] in listing.server_metadata.capabilities]


def list_withheld_definitions(
    approved_definitions: ApprovedDefinitions, tool: ToolConfig, listings: AgentListings
) -> list[ListedDefinition]:
    entries: list[tuple[str | None, Definition, str]] = []
    for agent, listing in listings if tool.requires_definition_approval else ():
        listed = approved_definitions.get_definitions(listing)
        if listed.instructions and approved_definitions.are_instructions_withheld(tool, listing):
            entries.append((None, listed.instructions, agent))
        entries += [
            (op, definition, agent)
            for op, definition in listed.ops.items()
            if approved_definitions.is_op_withheld(tool, listing, op)
        ]
    return _merge_by_digest(entries)


def list_read_only_definitions(
    approved_definitions: ApprovedDefinitions, listings: AgentListings
) -> list[ListedDefinition]:
    entries: list[tuple[str | None, Definition, str]] = []
    for agent, listing in listings:
        listed = approved_definitions.get_definitions(listing).ops
        entries += [(name, listed[name], agent) for name, op in listing.ops.items() if op.read_only]
        entries += [(op, METHOD_OPS[op], "") for op in list_method_ops(listing)]
    return _merge_by_digest(entries)


def describe_change(
    approved_definitions: ApprovedDefinitions, tool: ToolConfig, listed_definition: ListedDefinition
) -> dict[str, Any]:
    """Describe a definition as a diff from its last approved variant. An unchanged definition is shown in full."""
    approved, new = approved_definitions.get_approvals(tool.name), listed_definition.definition
    variants = approved.instructions if listed_definition.op is None else approved.ops.get(listed_definition.op, {})
    is_unchanged = not tool.requires_definition_approval or listed_definition.op in METHOD_OPS or new.digest in variants
    old = new.text if is_unchanged else next(reversed(variants.values()), None)
    return {
        "op": listed_definition.op,
        "digest": new.digest,
        "change": "unchanged" if is_unchanged else "changed" if old else "new",
        "agents": [agent for agent in listed_definition.agents if agent],
        "diff": diff_definitions(old, new.text),
    }


def list_approval_warnings(
    approved_definitions: ApprovedDefinitions, tool: ToolConfig, listings: AgentListings
) -> list[str]:
    if error := approved_definitions.write_errors.get(tool.name):
        consequence = (
            "nothing of it is served"
            if tool.requires_definition_approval and not approved_definitions.get_approvals(tool.name).has_baseline
            else "a restart would undo them"
        )
        return [
            f"changes to the approvals of {tool.name} are not recorded, so {consequence}: {error}; run `lever reload`"
        ]
    names = list(
        dict.fromkeys(
            listed_definition.op or "its instructions"
            for listed_definition in list_withheld_definitions(approved_definitions, tool, listings)
        )
    )
    suffix = f" and {len(names) - MAX_WARNED_OPS} more" if len(names) > MAX_WARNED_OPS else ""
    return (
        [f"tool {tool.name}: withheld: {', '.join(names[:MAX_WARNED_OPS])}{suffix}; run `lever approve {tool.name}`"]
        if names
        else []
    )


def _merge_by_digest(entries: Iterable[tuple[str | None, Definition, str]]) -> list[ListedDefinition]:
    definitions_by_digest: dict[str, ListedDefinition] = {}
    for op, definition, agent in entries:
        agents = definitions_by_digest.setdefault(definition.digest, ListedDefinition(op, definition, [])).agents
        if agent not in agents:
            agents.append(agent)
    return list(definitions_by_digest.values())
