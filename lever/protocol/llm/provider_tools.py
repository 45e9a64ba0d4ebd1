"""Distinguish client-run tools from provider-run tools. Unlisted types count as provider-run."""

import re
from collections.abc import Mapping
from typing import Any

from lever.common.text import fold_case

_DATE_SUFFIX = re.compile(r"_(\d{8}|\d{4}_\d\d_\d\d)\Z")
_CLIENT_TOOL_TYPES = {
    "anthropic": {"custom", "bash", "text_editor", "computer", "computer_toolset", "browser_toolset", "memory", "wait"},
    "openai": {"function", "custom", "namespace", "local_shell", "apply_patch", "computer", "computer_use_preview"},
    "gemini": {"functiondeclarations", "computeruse"},
}
_TYPE_ALIASES = {"mcptoolset": "mcp", "mcpservers": "mcp", "websearchpreview": "websearch"}


def normalize_key(name: str) -> str:
    """Normalize `name`, so that `file_uri`, `fileUri` and `FILEURI` are equal."""
    return fold_case(name).replace("_", "")


def get_feature_name(name: str) -> str:
    """Return the normalized `allow` entry that permits every version of the tool type `name`."""
    base_name = normalize_key(_DATE_SUFFIX.sub("", name))
    return _TYPE_ALIASES.get(base_name, base_name)


def list_provider_tools(style: str, tool: Mapping[str, Any]) -> list[str]:
    """Return the provider-run tool types that `tool` requests. Its keys must be normalized."""
    if style == "gemini":
        return [key for key, value in tool.items() if key not in _CLIENT_TOOL_TYPES[style] and value is not None]
    kind = tool.get("type")
    if kind is None and "name" in tool and "inputschema" in tool:
        return []
    if not isinstance(kind, str) or not kind:
        return ["untyped"]
    if _DATE_SUFFIX.sub("", kind) in _CLIENT_TOOL_TYPES[style] or (style == "openai" and _is_set_to_client(kind, tool)):
        return []
    return [kind]


def _is_set_to_client(kind: str, tool: Mapping[str, Any]) -> bool:
    """Return whether a tool type that can run on either side is configured to run on the client."""
    if kind == "shell":
        return isinstance(environment := tool.get("environment"), dict) and environment.get("type") == "local"
    return kind in ("tool_search", "video_read") and tool.get("execution") == "client"
