"""The searchable text of ops and skills. It comes from servers and may have any shape and size."""

from dataclasses import dataclass
from typing import Any, Self

import msgspec

from lever.common.limits.router import MAX_FIELD_CHARS, MAX_INSTRUCTIONS_CHARS

SKILLS = "skills"


@dataclass(frozen=True, slots=True)
class SearchDocument:
    tool: str
    op: str
    description: str = ""
    parameters: str = ""
    instructions: str = ""

    @classmethod
    def from_op(cls, tool: str, definition: bytes | msgspec.Raw, instructions: str | None = None) -> Self:
        """Build a document from an op's `tools/list` entry. Fields of the wrong type are ignored."""
        op = _as_dict(msgspec.json.decode(definition))
        title = _as_text(op.get("title")) or _as_text(_as_dict(op.get("annotations")).get("title"))
        properties = _as_dict(_as_dict(op.get("inputSchema")).get("properties"))
        parameters = (f"{name} {_as_text(_as_dict(schema).get('description'))}" for name, schema in properties.items())
        return cls(
            tool,
            _as_text(op.get("name")),
            f"{title} {_as_text(op.get('description'))}".strip()[:MAX_FIELD_CHARS],
            "\n".join(parameters)[:MAX_FIELD_CHARS],
            (instructions or "")[:MAX_INSTRUCTIONS_CHARS],
        )

    @classmethod
    def from_skill(cls, name: str, description: str) -> Self:
        return cls(SKILLS, name, description[:MAX_FIELD_CHARS])


def _as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else ""
