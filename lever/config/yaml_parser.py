"""Parse one YAML file into `ConfigNode` objects.

Nodes are built from parser events, because PyYAML's composer recurses without a limit and silently accepts duplicate
keys. Size and depth are counted with aliases expanded, so any traversal of the result is also bounded.
"""

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from lever.common.errors import ConfigError
from lever.common.limits import MIB
from lever.common.limits.config import (
    MAX_CONFIG_FILE_BYTES,
    MAX_EXPANDED_TEXT_CHARS,
    MAX_EXPANDED_VALUES,
    MAX_NESTING_LEVELS,
)
from lever.config.yaml_nodes import ConfigNode, build_config_error

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_MERGE_KEY = "<<"
_TEXT_TAG = "tag:yaml.org,2002:str"


def read_document(path: Path, label: str) -> ConfigNode:
    """Read the file at `path`, called `label` in errors. A file with only comments is null."""
    return parse_document(read_text(path, label), label)


def parse_document(text: str, label: str) -> ConfigNode:
    try:
        return _DocumentBuilder(label, yaml.parse(text, _LOADER)).build_document()
    except yaml.MarkedYAMLError as error:
        raise _build_syntax_error(error, text, label) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, max(text.find(chr(error.character)), 0)) + 1
        message = f"YAML does not allow the character U+{error.character:04X}"
        raise build_config_error(f"{label}:{line}", message, "Remove it, and save the file as UTF-8.") from None


def read_text(path: Path, label: str) -> str:
    """Return the file's text, or raise `ConfigError` if it is unreadable or too large."""
    try:
        # Opening a named pipe would block indefinitely.
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise build_config_error(label, "not a regular file", "Put a YAML file there.")
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_FILE_BYTES + 1)
    except OSError as error:
        raise build_config_error(
            label, f"cannot be read: {error.strerror}", f"Check {path} and its permissions."
        ) from None
    if len(data) > MAX_CONFIG_FILE_BYTES:
        raise build_config_error(
            label, f"larger than {MAX_CONFIG_FILE_BYTES // MIB} MiB", "Split it into files in lever.d."
        )
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise build_config_error(f"{label}:{line}", "not UTF-8 text", "Save the file as UTF-8.") from None


def _build_syntax_error(error: yaml.MarkedYAMLError, text: str, label: str) -> ConfigError:
    """Build an error that gives the line number but never the line's text, which may contain a secret."""
    line = error.problem_mark.line if error.problem_mark else 0
    message = f"not valid YAML: {error.problem}"
    if error.context_mark and error.context_mark.line != line:
        message += f", {error.context} from line {error.context_mark.line + 1}"
    nearby_lines = "\n".join(text.split("\n")[max(line - 1, 0) : line + 1])
    if "\t" in nearby_lines:
        hint = "Use spaces, not tabs."
    elif "\xa0" in nearby_lines:
        hint = "Replace the no-break space (U+00A0) on this line or the one above with a plain space."
    elif "```" in nearby_lines:
        hint = "Remove the Markdown fence (```)."
    elif "alias" in (error.context or ""):
        hint = 'Put a value that starts with * in quotes, as in op: "*".'
    else:
        hint = "Check the indentation, brackets and quotes there and just above."
    return build_config_error(f"{label}:{line + 1}", message, hint)


@dataclass(frozen=True, slots=True)
class _Anchor:
    """A node that an alias may repeat, and the size that each repetition adds."""

    node: ConfigNode
    value_count: int
    char_count: int
    depth: int


class _DocumentBuilder:
    def __init__(self, label: str, events: Iterator[yaml.Event]) -> None:
        self._label = label
        self._events = events
        self._anchors: dict[str, _Anchor] = {}
        self._value_count = self._char_count = self._max_depth = 0

    def build_document(self) -> ConfigNode:
        document = ConfigNode(f"{self._label}:1", "", "", is_unquoted=True)
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                node = self._build_node(event, self._format_source(event), "", 0)
                if document.is_null:
                    document = node
                elif not node.is_null:
                    raise node.build_error("a second YAML document", "Remove the `---`, or move the rest to lever.d.")
        return document

    def _format_source(self, event: yaml.Event) -> str:
        return f"{self._label}:{event.start_mark.line + 1 if event.start_mark else 1}"

    def _iter_collection_events(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _build_node(self, event: yaml.Event, source: str, key: str, level: int) -> ConfigNode:
        if isinstance(event, yaml.AliasEvent):
            return self._resolve_alias(event.anchor or "", source, key, level)
        tag = getattr(event, "tag", None)
        if tag not in (None, _TEXT_TAG):
            raise build_config_error(source, "YAML tags are not supported", "Put a value that starts with ! in quotes.")
        start_value_count, start_char_count, outer_max_depth = self._value_count, self._char_count, self._max_depth
        self._max_depth = level
        self._enforce_limits(source, 1, len(getattr(event, "value", "")), level)
        if isinstance(event, yaml.ScalarEvent):
            node = ConfigNode(source, key, event.value, is_unquoted=not event.style and tag is None)
        elif isinstance(event, yaml.SequenceStartEvent):
            items = [
                self._build_node(item, self._format_source(item), key, level + 1)
                for item in self._iter_collection_events()
            ]
            node = ConfigNode(source, key, items)
        else:
            node = ConfigNode(source, key, self._build_entries(level + 1))
        if anchor := getattr(event, "anchor", None):
            self._anchors[anchor] = _Anchor(
                node,
                self._value_count - start_value_count,
                self._char_count - start_char_count,
                self._max_depth - level,
            )
        self._max_depth = max(outer_max_depth, self._max_depth)
        return node

    def _resolve_alias(self, name: str, source: str, key: str, level: int) -> ConfigNode:
        # An anchor is registered only after its value ends, so a value cannot contain itself.
        if (anchor := self._anchors.get(name)) is None:
            hint = f"Define &{name} earlier in this file, or put the value in quotes."
            raise build_config_error(source, f"the alias *{name} has no complete anchor before it", hint)
        self._enforce_limits(source, anchor.value_count, anchor.char_count, level + anchor.depth)
        return replace(anchor.node, source=source, key=key)

    def _build_entries(self, level: int) -> dict[str, ConfigNode]:
        entries: dict[str, ConfigNode] = {}
        for event in self._iter_collection_events():
            name = self._build_node(event, self._format_source(event), "", level)
            if not isinstance(name.data, str):
                raise name.build_error("a key is a list or mapping", "Put text that contains { } or [ ] in quotes.")
            key = name.as_scalar()
            if key in entries:
                raise name.build_error(
                    f"repeated key `{key}`, first at {entries[key].source}", "Remove one entry, or merge the two."
                )
            entries[key] = self._build_node(next(self._events), name.source, key, level)
        merged: dict[str, ConfigNode] = {}
        if merge := entries.pop(_MERGE_KEY, None):
            for mapping in reversed(merge.as_non_empty_list()):
                merged.update(mapping.as_dict())
        return merged | entries

    def _enforce_limits(self, source: str, value_count: int, char_count: int, level: int) -> None:
        self._value_count += value_count
        self._char_count += char_count
        self._max_depth = max(self._max_depth, level)
        if level > MAX_NESTING_LEVELS:
            raise build_config_error(
                source, f"nested more than {MAX_NESTING_LEVELS} levels deep", "Check the brackets."
            )
        if self._value_count > MAX_EXPANDED_VALUES or self._char_count > MAX_EXPANDED_TEXT_CHARS:
            message = "the file is too large once its aliases are expanded"
            raise build_config_error(source, message, "Use fewer aliases, or split it into files in lever.d.")
