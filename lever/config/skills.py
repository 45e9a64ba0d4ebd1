"""Load skills: directories with a `SKILL.md`. They are the owner's instructions, so agents must not be able to modify
them.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from lever.common.errors import ConfigError
from lever.common.limits import KIB
from lever.common.limits.config import MAX_NAME_CHARS, MAX_SKILL_DESCRIPTION_CHARS, MAX_SKILL_FILE_BYTES, MAX_SKILLS
from lever.config.schema import Skill
from lever.config.workspace import Workspace
from lever.config.yaml_nodes import ConfigMapping, ConfigNode, build_config_error
from lever.config.yaml_parser import parse_document, read_text

_SKILL_FILE = "SKILL.md"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]*")
_FRONT_MATTER_START = re.compile(r"\s*---[ \t]*(?=\n)")
_FRONT_MATTER_END = re.compile(r"^---[ \t]*$", re.MULTILINE)
_FORMAT_HINT = "Start it with a line `---`, the keys `name` and `description`, and another line `---`."


def read_skills(nodes: Iterable[ConfigNode], root: Path, workspace: Workspace) -> tuple[Skill, ...]:
    skills: dict[str, Skill] = {}
    for node in nodes:
        directory = node.as_path(root)
        workspace.require_outside_workspace(directory, node.source, "the directory of skills")
        for file in _iter_skill_files(directory, node.source):
            workspace.require_outside_workspace(file, node.source, "the skill")
            skill = _read_skill(file)
            if (existing := skills.setdefault(skill.name, skill)) != skill:
                message = f"two skills are named `{skill.name}`: {existing.directory} and {skill.directory}"
                raise node.build_error(message, "Change the `name` of one.")
            if len(skills) > MAX_SKILLS:
                raise node.build_error(f"more than {MAX_SKILLS} skills", "List fewer directories under `skills`.")
    return tuple(skills.values())


def digest_skills(directories: Iterable[Path]) -> bytes:
    """Return a digest of the skill files, or empty bytes if one is unreadable; loading reports that error."""
    digest = hashlib.sha256()
    try:
        for file in (file for directory in directories for file in _iter_skill_files(directory, "")):
            text = _read_skill_text(file).encode()
            digest.update(b"%b\0%d\0%b" % (os.fsencode(file), len(text), text))
    except ConfigError:
        return b""
    return digest.digest()


def _iter_skill_files(directory: Path, source: str) -> Iterator[Path]:
    """Yield the SKILL.md of `directory`, or else that of each subdirectory."""
    if skill_file := _find_skill_file(directory, source):
        yield skill_file
        return
    for subdirectory in _list_entries(directory, source):
        if subdirectory.name.startswith((".", "_")) or os.path.isfile(subdirectory):
            continue
        if (file := _find_skill_file(subdirectory, source)) is None:
            hint = f"Add a {_SKILL_FILE}, or start the directory's name with `_` if it is not a skill."
            raise build_config_error(source, f"the skill {subdirectory} has no {_SKILL_FILE}", hint)
        yield file


def _find_skill_file(directory: Path, source: str) -> Path | None:
    matches = [entry for entry in _list_entries(directory, source) if entry.name.lower() == _SKILL_FILE.lower()]
    if len(matches) > 1:
        raise build_config_error(
            source,
            f"the skill {directory} has both {matches[0].name} and {matches[1].name}",
            "Remove one of the two files.",
        )
    return matches[0] if matches else None


def _list_entries(directory: Path, source: str) -> list[Path]:
    try:
        with os.scandir(directory) as entries:
            names = [entry.name for entry in islice(entries, MAX_SKILLS + 1)]
    except OSError as error:
        hint = f"`skills` must name a directory whose subdirectories each contain a {_SKILL_FILE}."
        raise build_config_error(source, f"{directory} cannot be read: {error.strerror}", hint) from None
    if len(names) > MAX_SKILLS:
        raise build_config_error(
            source, f"{directory} contains more than {MAX_SKILLS} entries", "Move some entries to another directory."
        )
    return [directory / name for name in sorted(names)]


def _read_skill_text(file: Path) -> str:
    if os.path.isfile(file) and os.path.getsize(file) > MAX_SKILL_FILE_BYTES:
        raise build_config_error(
            str(file), f"larger than {MAX_SKILL_FILE_BYTES // KIB} KiB", "Shorten it, or split the skill."
        )
    return re.sub(r"\r\n?", "\n", read_text(file, str(file)))


def _read_skill(file: Path) -> Skill:
    text = _read_skill_text(file)
    opening = _FRONT_MATTER_START.match(text)
    closing = _FRONT_MATTER_END.search(text, opening.end()) if opening else None
    if closing is None:
        raise build_config_error(
            str(file),
            "the front matter has no closing `---`" if opening else "the file has no front matter",
            _FORMAT_HINT,
        )
    mapping = ConfigMapping(parse_document(text[: closing.start()], str(file)), "the front matter")
    name, description = mapping.get_or_default("name", file.parent.name), mapping.require("description")
    if not _NAME.fullmatch(name.as_text()) or len(name.as_text()) > MAX_NAME_CHARS:
        hint = f"Set `name` to at most {MAX_NAME_CHARS} letters, digits, `-` and `_`."
        raise name.build_error(f"`{name.as_text()}` is not a valid name for a skill", hint)
    if not 0 < len(description_text := description.as_text().strip()) <= MAX_SKILL_DESCRIPTION_CHARS:
        raise description.build_type_error(f"from 1 to {MAX_SKILL_DESCRIPTION_CHARS} characters")
    static = mapping.read_optional("static", ConfigNode.as_boolean, False)
    return Skill(name.as_text(), description_text, text[closing.end() :].strip(), static, file.parent)
