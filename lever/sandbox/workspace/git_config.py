"""Parses and edits git config files, and decides which settings a sandbox may write to one.

The grammar is that of git-config(1). Where the two could differ, this parser raises ValueError, and the caller
treats the file as unsafe. Settings are judged by an allowlist.
"""

import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_ESCAPE = r'\\(?:\r?\n|[tbn"\\])'
_TOKEN = re.compile(
    r"[ \t]*+(?:"
    r'\[(?P<section>[A-Za-z0-9.-]++)(?:[ \t]++"(?P<subsection>(?:[^"\\\n]|\\[^\n])*+)")?\](?:[ \t]*+\r?\n)?'
    r"|(?P<name>[A-Za-z][A-Za-z0-9-]*+)[ \t]*+"
    rf'(?:=(?P<value>(?:[^"\\\n#;]|{_ESCAPE}|"(?:[^"\\\n]|{_ESCAPE})*+")*+)(?:[#;][^\n]*+)?)?(?:\r?\n|\Z)'
    r"|(?:[#;][^\n]*+)?(?:\r?\n|\Z))"
)
_VALUE_CHARACTER = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
_UNESCAPED = {"\\t": "\t", "\\b": "\b", "\\n": "\n", '\\"': '"', "\\\\": "\\", "\\\n": "", "\\\r\n": ""}
_ESCAPED = {ord(character): escape for escape, character in _UNESCAPED.items() if character}
_BYTE_ORDER_MARK = "\ufeff"

# `*` stands for a subsection. None of these names a program or a file.
_TEXT_KEYS = """
    user.name user.email init.defaultbranch submodule.active lfs.repositoryformatversion remote.*.partialclonefilter
    remote.*.gh-resolved branch.*.merge branch.*.vscode-merge-base branch.*.gh-merge-base submodule.*.branch
"""
_BOOLEAN_KEYS = """
    core.filemode core.bare core.ignorecase core.precomposeunicode core.symlinks core.sparsecheckout
    core.sparsecheckoutcone core.quotepath core.longpaths index.sparse extensions.worktreeconfig
    extensions.relativeworktrees push.autosetupremote fetch.prune rebase.autostash rebase.autosquash rerere.enabled
    remote.*.prune remote.*.promisor submodule.*.active
"""
_BOOLEAN = "(?i:true|false|yes|no|on|off|1|0)"
# Git exits at any other value, which would make the repository unusable on the host.
_ENUMERATED_VALUES = {
    "core.repositoryformatversion": "0|1",
    "core.logallrefupdates": f"{_BOOLEAN}|always",
    "core.autocrlf": f"{_BOOLEAN}|input",
    "core.eol": "lf|crlf|native",
    "core.safecrlf": f"{_BOOLEAN}|warn",
    "core.untrackedcache": f"{_BOOLEAN}|keep",
    "core.fsmonitor": "false",
    "index.version": "2|3|4",
    "extensions.objectformat": "sha1|sha256",
    "extensions.refstorage": "files|reftable",
    "pull.rebase": f"{_BOOLEAN}|merges|interactive",
    "pull.ff": f"{_BOOLEAN}|only",
    "push.default": "nothing|current|upstream|tracking|simple|matching",
    "merge.ff": f"{_BOOLEAN}|only",
    "merge.conflictstyle": "merge|diff3|zdiff3",
    "gc.auto": "[0-9]{1,9}",
    "color.ui": f"{_BOOLEAN}|auto|always|never",
    "branch.autosetupmerge": f"{_BOOLEAN}|always|inherit|simple",
    "branch.autosetuprebase": "never|local|remote|always",
    "branch.*.rebase": f"{_BOOLEAN}|merges|interactive",
    "remote.*.fetch": r"(?!-)[^\s:]+(:[^\s:]*)?",
    "remote.*.tagopt": "--(no-)?tags",
    "submodule.*.ignore": "all|dirty|untracked|none",
    "submodule.*.update": "checkout|rebase|merge|none",
}
# A new repository needs these. In an existing one, a change makes git misread it.
_FORMAT_KEYS = ("core.bare", "extensions.objectformat", "extensions.refstorage", "extensions.relativeworktrees")
# These run no program of the sandbox's, but are the owner's to choose.
_INERT_VALUES = {
    "commit.gpgsign": _BOOLEAN,
    "tag.gpgsign": _BOOLEAN,
    "gpg.format": "openpgp|x509|ssh",
    "user.signingkey": "(?!-).*",
    "core.hookspath": "/dev/null",
}
_URL_KEYS = """
    remote.*.url remote.*.pushurl remote.pushdefault branch.*.remote branch.*.pushremote submodule.*.url
    extensions.partialclone
"""
# `NAME::ADDRESS` and an unknown scheme both select a remote helper program.
_HELPER_URL = r"-|[\w+.-]*::|(?!(?:https?|ssh|git|file)://)[\w+.-]+://"
_VALUE_PATTERNS = {
    **dict.fromkeys(_TEXT_KEYS.split(), "(?!-).*"),
    **dict.fromkeys(_BOOLEAN_KEYS.split(), _BOOLEAN),
    **dict.fromkeys(_URL_KEYS.split(), rf"(?!{_HELPER_URL}).*"),
    **_ENUMERATED_VALUES,
    "branch.*.description": "(?s:.*)",
}
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f]")


class Key(NamedTuple):
    section: str
    subsection: str | None
    name: str

    def __str__(self) -> str:
        return ".".join(part for part in self if part is not None)


class _Token(NamedTuple):
    """A section header (its key has no name), a setting, or a comment or blank line (no key)."""

    text: str
    key: Key | None
    value: str | None  # None for a name without `=`, which means true


Values = list[str | None]


def parse_settings(content: bytes) -> dict[Key, Values]:
    """Return each key's values in file order, or raise ValueError."""
    settings: dict[Key, Values] = {}
    for token in _tokenize(content):
        if token.key and token.key.name:
            settings.setdefault(token.key, []).append(token.value)
    return settings


def is_harmless(key: Key, value: str | None) -> bool:
    """Return whether the setting can neither make git run a program nor name a file for it to read or write."""
    pattern = _VALUE_PATTERNS.get(f"{key.section}.{'' if key.subsection is None else '*.'}{key.name}")
    if pattern is None or _CONTROL_CHARACTER.search(f"{key.subsection}{value}"):
        return False
    if value is None:  # git exits if a text setting has no value
        return _BOOLEAN in pattern and not (key.subsection or "").startswith("-")
    return not (key.subsection or "").startswith("-") and bool(re.fullmatch(pattern, value))


def is_format_key(key: Key) -> bool:
    """Return whether the setting is harmless only in a new repository."""
    return str(key) in _FORMAT_KEYS


def is_inert(key: Key, value: str | None) -> bool:
    """Return whether the setting may stay in a config file that the host has replaced, whoever wrote it."""
    return str(key) in _INERT_VALUES and bool(re.fullmatch(_INERT_VALUES[str(key)], value or "true"))


def diff_settings(old: Mapping[Key, Values], new: Mapping[Key, Values]) -> dict[Key, Values]:
    """Return the values in `new` of each key that differs; a removed key has none."""
    return {key: new.get(key, []) for key in {**old, **new} if old.get(key) != new.get(key)}


def apply_changes(content: bytes, changes: Mapping[Key, Values]) -> bytes:
    """Return `content` with the values of `changes`. Other settings and comments keep their text and order."""
    sections: list[list[_Token]] = [[]]
    for token in _tokenize(content):
        if token.key and not token.key.name:
            sections.append([])
        sections[-1].append(token)
    additions: dict[Key | None, str] = {}
    for key, values in changes.items():
        header = key._replace(name="")
        additions[header] = additions.get(header, "") + "".join(_format_setting(key, value) for value in values)
    output = []
    for index, tokens in enumerate(sections):
        text = "".join(token.text for token in tokens if token.key not in changes)
        text += "\n" if text and not text.endswith("\n") else ""
        if index and tokens[0].key in additions:
            text += additions[tokens[0].key]
            additions[tokens[0].key] = ""
            if text.strip() == tokens[0].text.strip():
                continue
        output.append(text)
    output += (_format_header(header) + text for header, text in additions.items() if header and text)
    return os.fsencode("".join(output))


def _tokenize(content: bytes) -> Iterator[_Token]:
    text = os.fsdecode(content).removeprefix(_BYTE_ORDER_MARK)
    if "\0" in text:
        raise ValueError("a git config file contains a NUL byte")
    offset, header = 0, None
    while offset < len(text):
        match = _TOKEN.match(text, offset)
        if match is None or (match["name"] and header is None):
            raise ValueError(f"invalid git config syntax at offset {offset}")
        offset = match.end()
        if match["section"]:
            section, dot, subsection = match["section"].lower().partition(".")
            parts = [subsection] if dot else []
            if match["subsection"] is not None:
                parts.append(re.sub(r"\\(.)", r"\1", match["subsection"]))
            header = Key(section, ".".join(parts) if parts else None, "")
            yield _Token(match[0], header, None)
        elif match["name"] and header:
            value = None if match["value"] is None else _decode_value(match["value"])
            yield _Token(match[0], header._replace(name=match["name"].lower()), value)
        else:
            yield _Token(match[0], None, None)


def _decode_value(text: str) -> str:
    characters: list[str] = []
    is_quoted, significant_count = False, 0
    for character in _VALUE_CHARACTER.findall(text):
        if character in " \t\r" and not is_quoted:
            if characters:
                characters.append(character)
            continue
        if character == '"':
            is_quoted = not is_quoted
        elif decoded := _UNESCAPED.get(character, character):
            characters.append(decoded)
        significant_count = len(characters)
    return "".join(characters[:significant_count])


def _format_header(key: Key) -> str:
    if key.subsection is None:
        return f"[{key.section}]\n"
    subsection = re.sub(r'["\\]', r"\\\g<0>", key.subsection)
    return f'[{key.section} "{subsection}"]\n'


def _format_setting(key: Key, value: str | None) -> str:
    if value is None:
        return f"\t{key.name}\n"
    quote = '"' if value != value.strip() or re.search("[#;\r]", value) else ""
    return f"\t{key.name} = {quote}{value.translate(_ESCAPED)}{quote}\n"
