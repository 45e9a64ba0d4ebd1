"""The definitions that the owner has approved, for all agents and for read-only agents.

An approval takes effect only once stored. A withdrawal takes effect immediately and is stored as soon as possible.
"""

import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from lever.common.limits.catalog import MAX_APPROVED_VARIANTS
from lever.config.schema import ToolConfig
from lever.gate.catalog.definitions import Definition, canonicalize_definition
from lever.protocol import jsonrpc
from lever.protocol.mcp import constants
from lever.store.approved_definitions import ApprovedDefinitionStore, DefinitionVariants, ToolApprovals
from lever.store.database import StoreError
from lever.upstream.mcp.listing import ToolListing

_log = logging.getLogger(__name__)
_NO_APPROVALS = ToolApprovals()

# Reading a resource and getting a prompt are ops that no server defines, so they never change.
METHOD_OPS = {
    op: canonicalize_definition(jsonrpc.encode({"name": op})) for op in (constants.READ_RESOURCE, constants.GET_PROMPT)
}


@dataclass(frozen=True, slots=True)
class ToolDefinitions:
    ops: Mapping[str, Definition]
    instructions: Definition | None


@dataclass(frozen=True, slots=True)
class ListedDefinition:
    """One definition as currently listed by tool processes. `op` is None for the instructions."""

    op: str | None
    definition: Definition
    agents: list[str]  # whose processes list it; "" is a process that any agent may get


class ApprovedDefinitions:
    def __init__(self, store: ApprovedDefinitionStore) -> None:
        self.write_errors: dict[str, str] = {}  # by tool: why its record is not yet stored
        self._store = store
        self._approved = store.load()
        self._unsaved_baselines: dict[str, ToolDefinitions] = {}  # first listings that are not written yet
        self._definitions: WeakKeyDictionary[ToolListing, ToolDefinitions] = WeakKeyDictionary()

    def get_approvals(self, tool: str) -> ToolApprovals:
        return self._approved.get(tool, _NO_APPROVALS)

    def get_definitions(self, listing: ToolListing) -> ToolDefinitions:
        """Return the canonical definitions of `listing`, cached per listing."""
        if (definitions := self._definitions.get(listing)) is None:
            ops = {name: canonicalize_definition(bytes(op.definition)) for name, op in listing.ops.items()}
            instructions = listing.server_metadata.instructions
            definitions = self._definitions[listing] = ToolDefinitions(
                ops, canonicalize_definition(jsonrpc.encode(instructions)) if instructions else None
            )
        return definitions

    def is_op_withheld(self, tool: ToolConfig, listing: ToolListing, op: str) -> bool:
        """Return whether `op` lacks an approved definition, which includes an op missing from `listing`."""
        if not tool.requires_definition_approval or op in METHOD_OPS:
            return False
        definition = self.get_definitions(listing).ops.get(op)
        return definition is None or definition.digest not in self.get_approvals(tool.name).ops.get(op, ())

    def are_instructions_withheld(self, tool: ToolConfig, listing: ToolListing) -> bool:
        definition = self.get_definitions(listing).instructions if tool.requires_definition_approval else None
        return definition is not None and definition.digest not in self.get_approvals(tool.name).instructions

    def is_approved_read_only(self, tool: str, listing: ToolListing | None, op: str) -> bool:
        """Return whether read-only agents may use `op`. Without a `listing`, any approval passes provisionally."""
        digests = self.get_approvals(tool).read_only.get(op)
        if not digests or listing is None or op in METHOD_OPS:
            return bool(digests)
        is_read_only = op in listing.ops and listing.ops[op].read_only is True
        return is_read_only and self.get_definitions(listing).ops[op].digest in digests.values()

    def observe_listing(self, tool: ToolConfig, agent: str, listing: ToolListing) -> None:
        """Approve a tool's first listing, and drop read-only approvals of changed ops. `agent` is as in
        `ListedDefinition`.
        """
        name = tool.name
        before = after = self.get_approvals(name)
        if before.read_only:
            remaining_approvals = _update_read_only_approvals(before.read_only, agent, self.get_definitions(listing))
            after = self._approved[name] = replace(before, read_only=remaining_approvals)
        if tool.requires_definition_approval and not before.has_baseline:
            baseline = self._unsaved_baselines.setdefault(name, self.get_definitions(listing))
            listed_definitions = [ListedDefinition(op, definition, []) for op, definition in baseline.ops.items()]
            after = _add_approvals(
                after,
                listed_definitions
                + ([ListedDefinition(None, baseline.instructions, [])] if baseline.instructions else []),
            )
        if after != before or name in self.write_errors:
            try:
                self._save_approvals(name, after)
            except StoreError as error:
                if name not in self.write_errors:
                    _log.warning("the definitions of %s were not recorded: %s", name, error.message)
                self.write_errors[name] = error.message

    def approve_definitions(
        self, tool: ToolConfig, listed_definitions: Collection[ListedDefinition], *, read_only: bool
    ) -> None:
        approved = self.get_approvals(tool.name)
        if tool.requires_definition_approval:
            if tool.name in self._unsaved_baselines:
                raise StoreError(self.write_errors[tool.name], "Put that right, then run `lever reload`.")
            if server_definitions := [
                listed_definition for listed_definition in listed_definitions if listed_definition.op not in METHOD_OPS
            ]:
                approved = _add_approvals(approved, server_definitions)
        if read_only:
            digests = dict(approved.read_only)
            for listed_definition in listed_definitions:
                if listed_definition.op is not None:
                    digests[listed_definition.op] = digests.get(listed_definition.op, {}) | dict.fromkeys(
                        listed_definition.agents, listed_definition.definition.digest
                    )
            approved = replace(approved, read_only=digests)
        self._save_approvals(tool.name, approved)

    def withdraw_read_only(self, tool: str, ops: Collection[str]) -> None:
        """Withdraw the read-only approval of `ops`, even if the change cannot be stored."""
        retained = {op: digests for op, digests in self.get_approvals(tool).read_only.items() if op not in ops}
        approved = self._approved[tool] = replace(self.get_approvals(tool), read_only=retained)
        try:
            self._save_approvals(tool, approved)
        except StoreError as error:
            self.write_errors[tool] = error.message
            raise

    def delete_approvals(self, tool: str) -> None:
        """Delete the approvals of `tool`, so that its next listing is treated as the first."""
        self._store.delete(tool)
        for table in (self._approved, self._unsaved_baselines, self.write_errors):
            table.pop(tool, None)

    def _save_approvals(self, tool: str, approved: ToolApprovals) -> None:
        self._store.save(tool, approved)
        self._approved[tool] = approved
        self.write_errors.pop(tool, None)
        self._unsaved_baselines.pop(tool, None)


def _add_approvals(approved: ToolApprovals, listed_definitions: Iterable[ListedDefinition]) -> ToolApprovals:
    ops, instructions = dict(approved.ops), approved.instructions
    for listed_definition in listed_definitions:
        if listed_definition.op is None:
            instructions = _add_variant(instructions, listed_definition.definition)
        else:
            ops[listed_definition.op] = _add_variant(ops.get(listed_definition.op, {}), listed_definition.definition)
    return replace(approved, has_baseline=True, ops=ops, instructions=instructions)


def _add_variant(variants: DefinitionVariants, definition: Definition) -> DefinitionVariants:
    return dict(list((variants | {definition.digest: definition.text}).items())[-MAX_APPROVED_VARIANTS:])


def _update_read_only_approvals(
    approvals: Mapping[str, dict[str, str]], agent: str, listed: ToolDefinitions
) -> dict[str, dict[str, str]]:
    """Return the read-only approvals that remain valid after the process of `agent` listed `listed`."""
    remaining = {}
    for op, digests in approvals.items():
        retained = digests
        if current := listed.ops.get(op):
            if (previous_digest := digests.get(agent, digests.get("", current.digest))) != current.digest:
                retained = {agent_name: digest for agent_name, digest in digests.items() if digest != previous_digest}
            if current.digest in retained.values():
                retained = retained | {agent: current.digest}  # so that a later change in this process is detected
            elif not agent:
                retained = {}
        if retained:
            remaining[op] = retained
    return remaining
