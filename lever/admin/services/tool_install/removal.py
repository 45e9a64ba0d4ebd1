"""Deletes a tool's data as part of a config edit, so that a failure at any step restores all of it."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from lever.common.files import remove_tree, replace_files_with_rollback
from lever.gate.catalog.approved_definitions import ApprovedDefinitions
from lever.protocol.admin.method import ConfirmationResponse
from lever.store.state_paths import StatePaths


def request_confirmation(consequences: Sequence[str], accepted: Sequence[str] | None) -> ConfirmationResponse | None:
    """Return the reply that asks for confirmation, or None if the caller has `accepted` all `consequences`.

    A caller that passes no `accepted` list has confirmed by sending the request.
    """
    if accepted is None or set(consequences) <= set(accepted):
        return None
    return {"needs_confirmation": True, "consequences": list(consequences)}


def get_homes_directory(state_paths: StatePaths, tool: str) -> Path:
    return state_paths.get_tool_home(tool, "").parent


def describe_data(directory: Path, description: str) -> list[str]:
    """Return a line that names `directory` if there is any file in it."""
    has_files = any(files for _, _, files in os.walk(directory))
    return [f"{description}, in {directory}"] if has_files else []


@contextlib.contextmanager
def trash_directory(state_paths: StatePaths) -> Iterator[Path]:
    """Yield a directory for `moved_to_trash`, and delete it with its contents afterwards."""
    trash = Path(tempfile.mkdtemp(dir=state_paths.state_directory, prefix="trash-"))
    try:
        yield trash
    finally:
        remove_tree(trash)


@contextlib.contextmanager
def moved_to_trash(paths: Iterable[Path], trash: Path) -> Iterator[None]:
    """Move each of `paths` that exists into `trash`. If that or the block fails, move them all back."""
    with contextlib.ExitStack() as undo:
        for index, path in enumerate(filter(os.path.lexists, paths)):
            undo.callback(path.rename(trash / str(index)).rename, path)
        yield
        undo.pop_all()


@contextlib.contextmanager
def removing_tools(
    pins: ApprovedDefinitions,
    tools: Iterable[str],
    files: Mapping[Path, bytes | None],
    paths: Iterable[Path],
    trash: Path,
) -> Iterator[None]:
    """Write `files` and move `paths` to `trash`. The pins of `tools` go last, since that step cannot be undone."""
    with moved_to_trash(paths, trash), replace_files_with_rollback(files):
        yield
        for tool in tools:
            pins.delete_approvals(tool)
