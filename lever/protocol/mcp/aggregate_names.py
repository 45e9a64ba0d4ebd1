"""Op names on the aggregate endpoint.

A name depends only on its own tool and op, so adding or removing an op never renames another.
"""

import hashlib
import re

from lever.common.limits.aggregate import MAX_OP_NAME_CHARS, MAX_TOOL_PART_CHARS

AGGREGATE_ENDPOINT = ""  # represents the aggregate endpoint where a tool name is expected
DISCOVER, CALL, LOAD_SKILL = "discover_capabilities", "call_capability", "load_skill"
LIST_RESOURCES, READ_RESOURCE, GET_PROMPT = "list_resources", "read_resource", "get_prompt"

_UNSAFE = re.compile("[^A-Za-z0-9_-]")
_HASHED = re.compile(r"_h[0-9a-f]{8}\Z")


def build_aggregate_name(tool: str, op: str) -> str:
    plain_name = f"{tool}__{op}"
    if split_aggregate_name(plain_name) == (tool, op):
        return plain_name
    suffix = "_h" + hashlib.sha256(f"{tool}/{op}".encode(errors="surrogatepass")).hexdigest()[:8]
    return _UNSAFE.sub("_", f"{tool[:MAX_TOOL_PART_CHARS]}__{op}")[: MAX_OP_NAME_CHARS - len(suffix)] + suffix


def split_aggregate_name(name: str) -> tuple[str, str] | None:
    """Return the tool and op in `name`, or None if it is hashed or invalid."""
    tool, _, op = name.partition("__")
    is_plain = tool and op and len(name) <= MAX_OP_NAME_CHARS and not _UNSAFE.search(name) and not is_hashed(name)
    return (tool, op) if is_plain else None


def is_hashed(name: str) -> bool:
    return len(name) <= MAX_OP_NAME_CHARS and _HASHED.search(name) is not None
