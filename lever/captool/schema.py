"""Descriptions from docstrings, and JSON Schemas from type hints."""

import inspect
import re
import textwrap
from typing import Any

import msgspec

_ARGS_SECTION = re.compile(r"^(?:Args|Arguments):[ \t]*\n((?:[ \t]+.*\n|\n)*)", re.MULTILINE)
_ARGS_ENTRY = re.compile(r"^(\w+)(?: *\(.*?\))?:(.*\n(?:[ \t]+.*\n)*)", re.MULTILINE)
_DEFS = "#/$defs/"


def read_docstring(docstring: str | None) -> tuple[str, dict[str, str]]:
    """Split a docstring into the op's description and, from its `Args:` section, each argument's."""
    # With the section on the first line, cleandoc would take its entries' indent for the margin.
    opens_with_args = docstring is not None and docstring.startswith(("Args:", "Arguments:"))
    text = (docstring if docstring and opens_with_args else inspect.cleandoc(docstring or "")) + "\n"
    section = _ARGS_SECTION.search(text)
    if section is None:
        return text.strip(), {}
    entries = _ARGS_ENTRY.findall(textwrap.dedent(section[1]))
    description = text[: section.start()] + text[section.end() :]
    return description.strip(), {name: " ".join(argument_text.split()) for name, argument_text in entries}


def schema_of(hint: object) -> dict[str, Any]:
    """Describe a type with no `$ref` at the top, where clients look for `"type": "object"`."""
    schema = msgspec.json.schema(hint, schema_hook=_describe_object)
    reference = schema.pop("$ref", None)
    if reference is None:
        return schema
    definitions = schema.pop("$defs")
    name = reference.removeprefix(_DEFS)
    schema = {**definitions[name], **schema}
    if msgspec.json.encode(reference) not in msgspec.json.encode(definitions):  # a recursive type still needs it
        del definitions[name]
    return schema | {"$defs": definitions} if definitions else schema


def output_schema(hint: object) -> dict[str, Any] | None:
    """Describe a result if it is always an object: the handshake revisions allow no other kind of `outputSchema`."""
    try:
        schema = schema_of(hint)
    except TypeError:  # such as a union of two dataclasses, which can be sent although msgspec cannot describe it
        return None
    return schema if schema.get("type") == "object" else None


def _describe_object(kind: type) -> dict[str, Any]:
    if kind is not object:
        raise TypeError(f"{kind.__name__} has no JSON form; use a plain type, a Struct or a dataclass")
    return {"description": "Any JSON value."}
