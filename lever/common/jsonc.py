"""Parse JSON with comments and trailing commas, and edit it in place, preserving the text of unchanged values."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_STRING = r'"(?:[^"\\]++|\\.)*+"?'  # an unterminated string extends to the end of the text, so nothing is scanned twice
_COMMENT = re.compile(rf"({_STRING})|//[^\r\n]*|/\*.*?\*/|(/\*.*)", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING}|[\[{{]\s*+,)|,(?=\s*+[\]}}])", re.DOTALL)
_SPACE = re.compile(r"\s*")
_SEPARATORS = re.compile(r"[\s,:]*")
_INDENT = re.compile(r"[ \t]*")
_LINE_END = re.compile(r"[ \t]*[\r\n]")
_decode = json.JSONDecoder().raw_decode

_Edit = tuple[int, int, str]  # start offset, end offset, replacement text


def loads(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        uncommented = _replace_with_spaces(_COMMENT, text)
        return json.loads(_replace_with_spaces(_TRAILING_COMMA, uncommented)) if uncommented.strip(" \t\r\n") else {}


def rewrite_text(text: str, old: dict[str, Any], new: dict[str, Any]) -> str:
    """Return `text`, which parses to `old`, edited so that it parses to `new`."""
    source = _JsoncDocument(text)
    if not source.uncommented.strip():
        source = _JsoncDocument(f"{text.rstrip()}{source.newline}{{}}{source.newline}".lstrip())
    pieces, copied_offset = [], 0
    for start, end, piece in sorted(
        source.compute_edits(_skip_pattern(_SPACE, source.uncommented, 0), old, new), key=lambda edit: edit[:2]
    ):
        pieces += [source.text[copied_offset:start], piece]
        copied_offset = end
    return "".join([*pieces, source.text[copied_offset:]])


@dataclass(frozen=True, slots=True)
class _Member:
    key: Any  # its name in an object, its index in an array
    start: int
    value_start: int
    end: int
    comma_offset: int | None


class _JsoncDocument:
    def __init__(self, text: str) -> None:
        self.text = text
        self.uncommented = _replace_with_spaces(_COMMENT, text)
        self.newline = "\r\n" if "\r\n" in text else "\n"
        self._strict_json = _replace_with_spaces(_TRAILING_COMMA, self.uncommented)
        indented = re.search(r'\n([ \t]+)"', self.uncommented)
        self._indent_unit = indented[1] if indented else "  "

    def compute_edits(self, start: int, old: Any, new: Any) -> Iterator[_Edit]:
        """Yield the edits that change the value at `start` from `old` to `new`."""
        if old is new or old == new:
            return
        if not isinstance(old, dict | list) or type(old) is not type(new):
            yield start, _decode(self._strict_json, start)[1], _dumps(new)
            return
        members, close_offset = self._parse_members(start)
        if isinstance(new, dict):
            retained = [member for member in members if member.key in new]
            added = [(f"{_dumps(key)}: ", value) for key, value in new.items() if key not in old]
            # for duplicate keys, the last one applies
            for key, member in {member.key: member for member in retained}.items():
                yield from self.compute_edits(member.value_start, old[key], new[key])
        else:
            retained = []
            for member in members:
                if new[len(retained) : len(retained) + 1] == [old[member.key]]:
                    retained.append(member)
            added = [("", value) for value in new[len(retained) :]]
        retained_set = set(retained)
        for member in members:
            if member not in retained_set:
                yield from self._remove_member(member)
        has_trailing_comma = bool(members) and members[-1].comma_offset is not None
        if retained and (comma := retained[-1].comma_offset) is not None and not (added or has_trailing_comma):
            yield comma, comma + 1, ""
        elif retained and retained[-1].comma_offset is None and added:
            yield retained[-1].end, retained[-1].end, ","
        if added:
            yield self._append_members(start, close_offset, members, added, "," if has_trailing_comma else "")

    def _parse_members(self, start: int) -> tuple[list[_Member], int]:
        """Return the members of the object or array at `start`, and the offset of its closing bracket."""
        members: list[_Member] = []
        offset = _skip_pattern(_SPACE, self.uncommented, start + 1)
        while self.uncommented[offset] not in "]}":
            key, value_start = (
                _decode(self._strict_json, offset) if self.uncommented[start] == "{" else (len(members), offset)
            )
            value_start = _skip_pattern(_SEPARATORS, self.uncommented, value_start)
            end = _decode(self._strict_json, value_start)[1]
            after = _skip_pattern(_SPACE, self.uncommented, end)
            members.append(_Member(key, offset, value_start, end, after if self.uncommented[after] == "," else None))
            offset = _skip_pattern(_SEPARATORS, self.uncommented, end)
        return members, offset

    def _remove_member(self, member: _Member) -> Iterator[_Edit]:
        end = member.end + (member.comma_offset == member.end)
        ends_line = _LINE_END.match(self.text, end)
        yield self._skip_space_backward(member.start) if ends_line else member.start, end, ""
        if member.comma_offset is not None and member.comma_offset != member.end:
            yield member.comma_offset, member.comma_offset + 1, ""

    def _append_members(
        self, start: int, close_offset: int, members: list[_Member], added: list[tuple[str, Any]], tail: str
    ) -> _Edit:
        offset = self._skip_space_backward(close_offset)
        if members and not any(end in self.text[start:close_offset] for end in "\r\n"):
            return offset, offset, ",".join(f" {label}{_dumps(value)}" for label, value in added) + tail
        outer_indent = self._get_indent(start)
        on_own_line = members and "\n" in self.text[start : members[0].start]
        line = self.newline + (self._get_indent(members[0].start) if on_own_line else outer_indent + self._indent_unit)
        lines = ",".join(line + label + _dumps(value, self._indent_unit).replace("\n", line) for label, value in added)
        return (
            offset,
            offset,
            lines + tail + ("" if "\n" in self.text[offset:close_offset] else self.newline + outer_indent),
        )

    def _get_indent(self, offset: int) -> str:
        line_start = self.text.rfind("\n", 0, offset) + 1
        return self.text[line_start : _skip_pattern(_INDENT, self.text, line_start)]

    def _skip_space_backward(self, offset: int) -> int:
        while self.text[offset - 1] in " \t\r\n":
            offset -= 1
        return offset


def _replace_with_spaces(pattern: re.Pattern[str], text: str) -> str:
    """Replace each match that captures no group with spaces, preserving offsets and line numbers."""
    return pattern.sub(lambda match: match[0] if match.lastindex else re.sub(r"[^\n]", " ", match[0]), text)


def _skip_pattern(pattern: re.Pattern[str], text: str, offset: int) -> int:
    match = pattern.match(text, offset)
    return match.end() if match else offset


def _dumps(value: object, indent: str | None = None) -> str:
    return json.dumps(value, indent=indent)
