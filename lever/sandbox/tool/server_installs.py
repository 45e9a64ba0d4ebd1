"""The code that a server loads besides its program: its project, its sibling modules and its Python packages."""

import os
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from lever.common.limits.sandboxes import NEIGHBOR_ENTRIES
from lever.config.tools.command_paths import find_python_packages
from lever.sandbox.bubblewrap import find_install_paths

SCRIPT_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts")
_PRIVATE_PROJECT_PATTERNS = (".git", ".env", ".env.*", ".envrc")
_PROJECT_FILES = ("pyproject.toml", "package.json")


def find_install(path: Path, instance_directory: Path, untrusted: Collection[Path]) -> Iterator[Path]:
    """Yield the paths to mount read-only for `path`, which a command names as code, apart from its projects."""
    yield from find_install_paths(path, untrusted)
    if path.name == "uvx":
        yield path.with_name("uv")
    if user_base := find_python_user_base(path):
        yield from user_base.glob("lib/python*/site-packages")
    if _is_script(path) and not _find_script_project(path, instance_directory):
        yield from _find_sibling_modules(path)


def find_projects(path: Path, instance_directory: Path, untrusted: Collection[Path]) -> Iterator[Path]:
    """Yield the source directories that `path` imports from: a script's project, and editable Python packages."""
    for part in find_install_paths(path, untrusted):
        if part.name == "pyvenv.cfg":
            yield from _find_editable_packages(part.parent, instance_directory)
    if _is_script(path) and (project := _find_script_project(path, instance_directory)):
        yield project


def list_private_project_files(project: Path) -> list[Path]:
    """Return the repository and the environment files of `project`, which are not code."""
    paths = (path for pattern in _PRIVATE_PROJECT_PATTERNS for path in sorted(project.glob(pattern)))
    return [path for path in paths if not os.path.exists(path / "pyvenv.cfg") and not path.is_symlink()]


def find_python_user_base(program: Path) -> Path | None:
    """Return the prefix of `pip install --user`, if `program` may import from it."""
    user_base = Path.home() / ".local"
    may_import = program.parent == user_base / "bin" or program.name.startswith("python")
    return user_base if may_import and any(user_base.glob("lib/python*/site-packages")) else None


def _find_editable_packages(environment: Path, instance_directory: Path) -> Iterator[Path]:
    for path in find_python_packages(environment / "bin/python"):
        path = Path(os.path.normpath(path))
        is_source = not path.is_relative_to(environment) and os.path.isdir(path)
        if is_source and not _contains_private_files(path, instance_directory):
            yield path


def _is_script(path: Path) -> bool:
    return path.suffix in SCRIPT_SUFFIXES and os.path.isfile(path)


def _find_script_project(script: Path, instance_directory: Path) -> Path | None:
    for directory in script.parents:
        if _contains_private_files(directory, instance_directory):
            break
        if any(os.path.exists(directory / name) for name in _PROJECT_FILES):
            return directory
    return None


def _find_sibling_modules(script: Path) -> Iterator[Path]:
    suffixes = (".py",) if script.suffix == ".py" else SCRIPT_SUFFIXES[1:]
    try:
        entries = list(islice(script.parent.iterdir(), NEIGHBOR_ENTRIES + 1))
    except OSError:
        return
    for entry in entries if len(entries) <= NEIGHBOR_ENTRIES and script.parent != Path.home() else ():
        is_package = os.path.isfile(entry / "__init__.py") if script.suffix == ".py" else entry.name == "node_modules"
        if (is_package or entry.suffix in suffixes) and not entry.is_symlink():
            yield entry


def _contains_private_files(directory: Path, instance_directory: Path) -> bool:
    return any(other.is_relative_to(directory) for other in (instance_directory, Path.home()))
