"""Locates the strings of an MCP message, and tells which are names that a client must send back unchanged."""

import re
from collections.abc import Iterator
from enum import Enum, auto

_STRING_PATTERN = rb'"([^"\\]*+(?:\\.[^"\\]*+)*+)"?'
_STRING = re.compile(_STRING_PATTERN, re.DOTALL)
_TOKEN = re.compile(_STRING_PATTERN + rb"(\s*+:)?|[{}]", re.DOTALL)
_LISTS = (b"tools", b"prompts", b"resources", b"resourceTemplates", b"content")
_NAME_PATHS = {
    *((b"result", list_key, b"name") for list_key in _LISTS),
    (b"result", b"prompts", b"arguments", b"name"),
    (b"result", b"nextCursor"),
}
_URI_PATHS = {
    *((b"result", list_key, b"uri") for list_key in (b"resources", b"contents", b"content")),
    (b"result", b"resourceTemplates", b"uriTemplate"),
    (b"result", b"content", b"resource", b"uri"),
    (b"params", b"uri"),
}
_SCHEMA_PATHS = {
    (b"result", b"tools", b"inputSchema"),
    (b"result", b"tools", b"outputSchema"),
    (b"params", b"requestedSchema"),
}
_SCHEMA_NAME_KEYS = {b"required", b"$ref", b"enum", b"const", b"propertyName", b"x-mcp-header"}
_LONGEST_PATH = max(map(len, _NAME_PATHS | _URI_PATHS))


class Role(Enum):
    TEXT = auto()
    NAME = auto()
    URI = auto()


def find_strings(message: bytes) -> Iterator[tuple[re.Match[bytes], Role]]:
    """Yield each JSON string of `message` as text. Group 1 of a match is the content between the quotes."""
    return ((string, Role.TEXT) for string in _STRING.finditer(message))


def classify_strings(message: bytes) -> Iterator[tuple[re.Match[bytes], Role]]:
    """Yield each JSON string of `message` with its role. `message` need not be valid JSON."""
    path: list[bytes] = []  # the current key of each open object; arrays add nothing
    for token in _TOKEN.finditer(message):
        if token[1] is None:
            if token[0] == b"{":
                path.append(b"")
            elif path:
                path.pop()
            continue
        if is_key := bool(token[2] and path):
            path[-1] = token[1]
        yield token, _get_role(path, is_key)


def _get_role(path: list[bytes], is_key: bool) -> Role:
    prefix = tuple(path[: _LONGEST_PATH + 1])
    if prefix[:2] in _SCHEMA_PATHS or prefix[:3] in _SCHEMA_PATHS:
        return Role.NAME if is_key or path[-1] in _SCHEMA_NAME_KEYS else Role.TEXT
    if is_key:  # the keys of structured content must match the output schema's property names
        return Role.NAME if prefix[:2] == (b"result", b"structuredContent") else Role.TEXT
    if prefix in _NAME_PATHS:
        return Role.NAME
    return Role.URI if prefix in _URI_PATHS else Role.TEXT
