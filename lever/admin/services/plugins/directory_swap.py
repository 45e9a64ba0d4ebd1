"""Replaces a plugin's directory. That takes several renames, so an interrupted swap is completed or rolled back
later.
"""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from lever.common.errors import LeverError
from lever.config.paths import PLUGIN_DIRECTORY
from lever.config.plugins import PLUGIN_STATE_DIRECTORY

# followed by the plugin's name. Such a directory is complete, and may hold plugin state.
_OUTGOING_PREFIX = ".outgoing-"


@contextlib.contextmanager
def staging_directory(root: Path) -> Iterator[Path]:
    """Yield a path beside the plugins that the config loader ignores, and delete it afterwards."""
    directory = root / PLUGIN_DIRECTORY
    existed, path = os.path.lexists(directory), directory / f".{secrets.token_hex(8)}"
    try:
        yield path
    finally:
        if path.is_symlink():
            path.unlink()
        shutil.rmtree(path, ignore_errors=True)
        if not existed:
            with contextlib.suppress(OSError):  # it holds a plugin now
                directory.rmdir()


@contextlib.contextmanager
def swap_plugin_directory(plugin_directory: Path, new_directory: Path | None, trash_directory: Path) -> Iterator[None]:
    """Move `new_directory` to `plugin_directory` with the plugin's state, and the rest to `trash_directory`. Roll back
    on an error.
    """
    old_directory = plugin_directory.with_name(_OUTGOING_PREFIX + plugin_directory.name)
    moves = [(plugin_directory, old_directory)] if (is_installed := os.path.lexists(plugin_directory)) else []
    if new_directory:
        moves += [(new_directory, plugin_directory)]
        moves += (
            [(old_directory / PLUGIN_STATE_DIRECTORY, plugin_directory / PLUGIN_STATE_DIRECTORY)]
            if os.path.lexists(plugin_directory / PLUGIN_STATE_DIRECTORY)
            else []
        )
    with contextlib.ExitStack() as rollback:
        for source, target in moves:
            source.rename(target)
            rollback.callback(target.rename, source)
        yield
        if is_installed:
            old_directory.rename(trash_directory)
        rollback.pop_all()


def list_interrupted_swaps(root: Path) -> list[Path]:
    """Return the directories left by swaps. Without the instance lock, such a swap may still be running."""
    return sorted((root / PLUGIN_DIRECTORY).glob(f"{_OUTGOING_PREFIX}*"))


def recover_interrupted_swaps(root: Path) -> None:
    """Restore each missing plugin, and move its state into each new one. The caller must hold the instance lock."""
    for old_directory in list_interrupted_swaps(root):
        plugin_directory = old_directory.with_name(old_directory.name.removeprefix(_OUTGOING_PREFIX))
        try:
            if not os.path.lexists(plugin_directory):
                old_directory.rename(plugin_directory)
                continue
            if os.path.lexists(old_directory / PLUGIN_STATE_DIRECTORY):
                # this never replaces a non-empty directory
                (old_directory / PLUGIN_STATE_DIRECTORY).rename(plugin_directory / PLUGIN_STATE_DIRECTORY)
            with staging_directory(root) as trash_directory:
                old_directory.rename(trash_directory)
        except OSError as error:
            raise LeverError(
                f"a change of the plugin {plugin_directory.name} was interrupted, and cannot be completed: "
                f"{error.strerror}",
                f"Move what you need from {old_directory / PLUGIN_STATE_DIRECTORY} to "
                f"{plugin_directory / PLUGIN_STATE_DIRECTORY}, then delete {old_directory}.",
            ) from None
