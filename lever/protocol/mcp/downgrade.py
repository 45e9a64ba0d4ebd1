"""Convert a stateless-era server's messages to the form that handshake-era revisions allow."""

from collections.abc import Mapping

from msgspec import Raw

from lever.protocol import jsonrpc
from lever.protocol.jsonrpc import RawFields
from lever.protocol.mcp import constants

_ROOT_KEYWORDS = ("$schema", "$defs", "definitions")  # references name these from the root


def downgrade_result(stateless_result: Mapping[str, object]) -> dict[str, object]:
    handshake_result = {key: value for key, value in stateless_result.items() if key not in constants.STATELESS_FIELDS}
    if isinstance(meta := handshake_result.get("_meta"), Raw) and constants.SERVER_INFO in (
        meta_fields := jsonrpc.decode_fields(meta)
    ):
        del meta_fields[constants.SERVER_INFO]
        handshake_result["_meta"] = meta_fields
        if not meta_fields:
            del handshake_result["_meta"]
    return handshake_result


def wrap_definition(definition: RawFields) -> Raw | None:
    """Wrap the output schema in an object, as handshake-era revisions require. Return None if no wrapping is needed."""
    if (
        jsonrpc.decode_field(schema := jsonrpc.decode_fields(definition.get("outputSchema")), "type") == "object"
        or not schema
    ):
        return None
    root = {key: schema.pop(key) for key in _ROOT_KEYWORDS if key in schema}
    wrapper = {"type": "object", "properties": {"result": schema}, "required": ["result"], **root}
    return jsonrpc.encode_raw({**definition, "outputSchema": wrapper})


def wrap_structured_content(stateless_result: RawFields, is_output_wrapped: bool) -> None:
    """Wrap the result's structured content in place, to match `wrap_definition`."""
    content = stateless_result.get("structuredContent")
    if content is not None and (is_output_wrapped or memoryview(content)[0] != ord("{")):
        stateless_result["structuredContent"] = jsonrpc.encode_raw({"result": content})
