"""The owner's view of one tool: its summary and its ops."""

from collections.abc import Mapping
from typing import Any

from msgspec import Raw

from lever.config.schema import ToolConfig
from lever.gate.catalog.approved_definitions import METHOD_OPS, ApprovedDefinitions
from lever.gate.catalog.enabled_ops import get_op_label, is_op_enabled
from lever.gate.catalog.pending_review import AgentListings, describe_change, list_method_ops, list_withheld_definitions
from lever.protocol import jsonrpc
from lever.protocol.mcp import constants
from lever.upstream.mcp.client import ServerMetadata
from lever.upstream.mcp.listing import OpDefinition, ToolListing, parse_op_definition


class ToolDetailView:
    """Shows the first process's definition where processes differ, and the last approved one if there is no process."""

    def __init__(self, approved_definitions: ApprovedDefinitions, tool: ToolConfig, listings: AgentListings) -> None:
        self._approved_definitions, self._tool, self._listings = approved_definitions, tool, listings
        self._withheld = list_withheld_definitions(approved_definitions, tool, listings)
        self._listing = _merge_listings(listings) if listings else self._build_approved_listing()
        approved = approved_definitions.get_approvals(tool.name).read_only
        listed = (*self._listing.ops, *list_method_ops(self._listing))
        self.ops = list(dict.fromkeys((*listed, *(tool.operations or ()), *tool.op_overrides, *approved)))

    def get_summary(self) -> dict[str, Any]:
        has_approved_listing = (
            self._tool.requires_definition_approval
            and self._approved_definitions.get_approvals(self._tool.name).has_baseline
        )
        return {
            "listed_from": "server" if self._listings else "record" if has_approved_listing else "config",
            "op_count": len(self.ops),
            "enabled_count": sum(is_op_enabled(self._tool, self._listing, op) for op in self.ops),
            "withheld_count": len({listed.op for listed in self._withheld}),
        }

    def get_details(self) -> dict[str, Any]:
        changes: dict[str | None, list[dict[str, Any]]] = {}
        for listed in self._withheld:
            changes.setdefault(listed.op, []).append(describe_change(self._approved_definitions, self._tool, listed))
        return {
            "instructions": {"text": self._listing.server_metadata.instructions, "withheld": changes.get(None, [])},
            "operations": [self._describe_op(op) | {"withheld": changes.get(op, [])} for op in self.ops],
        }

    def _describe_op(self, name: str) -> dict[str, Any]:
        op = self._listing.ops.get(name)
        definition = _decode_definition(op.definition) if op else {}
        schema, description = _as_object(definition.get("inputSchema")), definition.get("description")
        parameter_names = (
            (constants.TARGET_PARAM_BY_METHOD[name],)
            if name in METHOD_OPS
            else (self._tool.operations or {}).get(name, ())
        )
        return {
            "name": name,
            "listed": op is not None or name in list_method_ops(self._listing),
            "description": description if isinstance(description, str) else "",
            "parameters": _describe_parameters(schema if op else {"properties": dict.fromkeys(parameter_names)}),
            "schema": schema,
            "annotations": _as_object(definition.get("annotations")),
            "label": get_op_label(self._listing, name),
            "enabled": is_op_enabled(self._tool, self._listing, name),
            "read_only_approved": name in self._approved_definitions.get_approvals(self._tool.name).read_only,
        }

    def _build_approved_listing(self) -> ToolListing:
        approved = self._approved_definitions.get_approvals(self._tool.name)
        variants, instructions = (
            (approved.ops, approved.instructions) if self._tool.requires_definition_approval else ({}, {})
        )
        ops = (parse_op_definition(Raw(next(reversed(texts.values()))), stateless=False) for texts in variants.values())
        instructions_text = jsonrpc.decode(next(reversed(instructions.values()), b"null"))
        return ToolListing(ServerMetadata(None, {}, instructions_text), {op.name: op for op in ops if op}, {})


def _merge_listings(listings: AgentListings) -> ToolListing:
    ops: dict[str, OpDefinition] = {}
    for _, listing in listings:
        ops |= {name: op for name, op in listing.ops.items() if name not in ops}
    return ToolListing(listings[0][1].server_metadata, ops, {})


def _decode_definition(definition: Raw) -> Mapping[str, Any]:
    """Decode the displayed fields of `definition`, omitting any that cannot be decoded."""
    fields = jsonrpc.decode_fields(definition)
    return {key: jsonrpc.decode_field(fields, key) for key in ("description", "inputSchema", "annotations")}


def _as_object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _describe_parameters(schema: Mapping[str, Any]) -> list[dict[str, Any]]:
    required = schema.get("required")
    required_names = {name for name in required if isinstance(name, str)} if isinstance(required, list) else set()
    properties = _as_object(schema.get("properties"))
    return [
        _describe_parameter(name, _as_object(property_schema)) | {"required": name in required_names}
        for name, property_schema in properties.items()
    ]


def _describe_parameter(name: str, property_schema: Mapping[str, Any]) -> dict[str, Any]:
    kind, description = property_schema.get("type"), property_schema.get("description")
    kinds = [type_name for type_name in (kind if isinstance(kind, list) else [kind]) if isinstance(type_name, str)]
    return {
        "name": name,
        "type": " or ".join(kinds),
        "description": description if isinstance(description, str) else "",
    }
