"""Reads a `.env` file with python-dotenv, and edits one in place. Only values that need no quotes are written."""

import io
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dotenv.parser import Binding


def loads(text: str) -> dict[str, str]:
    """Return the variables of `text`. `${NAME}` stays literal, and a line that cannot be parsed is ignored."""
    return {entry.key: entry.value for entry in _parse_entries(text) if entry.key and entry.value is not None}


def find_invalid_line(text: str) -> int | None:
    """Return the number of the first line of `text` that cannot be parsed."""
    for entry in _parse_entries(text):
        if entry.error:
            source = entry.original.string
            return entry.original.line + source.removesuffix(source.lstrip()).count("\n")
    return None


def rewrite_text(text: str, old: dict[str, Any], new: dict[str, Any]) -> str:
    """Return `text`, which parses to `old`, edited so that it parses to `new`."""
    updated_text = "\ufeff" if text.startswith("\ufeff") else ""
    for entry in _parse_entries(text):
        name, source = entry.key, entry.original.string
        if name is None or name not in old or new.get(name) == old[name]:
            updated_text += source
            continue
        updated_text += source.removesuffix(source.lstrip())  # the blank lines before the entry
        if name in new:
            updated_text += _replace_value(source.lstrip(), name, entry.value or "", new[name])
    newline = "\r\n" if "\r\n" in text else "\n"
    added_lines = "".join(f"{name}={value}{newline}" for name, value in new.items() if name not in old)
    return (
        updated_text
        + (newline if added_lines and updated_text and not updated_text.endswith("\n") else "")
        + added_lines
    )


def _replace_value(source: str, name: str, old_value: str, new_value: str) -> str:
    """Return the entry `source` with `new_value`, keeping its layout and comment where the old value is literal."""
    head, separator, tail = source.partition("=")
    edited = head + separator + tail.replace(old_value, new_value, 1)
    return edited if loads(edited) == {name: new_value} else f"{name}={new_value}{source[len(source.rstrip()) :]}"


def _parse_entries(text: str) -> list["Binding"]:
    if not text:
        return []
    from dotenv.parser import parse_stream  # slow to import, and most runs have no such file

    return list(parse_stream(io.StringIO(text.removeprefix("\ufeff"))))
