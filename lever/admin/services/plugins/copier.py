"""Copies the files that a manifest lists. The source is untrusted: only regular files are copied, within limits."""

import hashlib
import os
import stat
from pathlib import Path

from lever.common.errors import LeverError
from lever.common.files import open_directory_no_follow
from lever.common.limits import MIB
from lever.common.limits.plugins import MAX_PLUGIN_BYTES, MAX_PLUGIN_ENTRIES
from lever.config.plugins import MANIFEST_FILE, PluginManifest
from lever.config.workspace import Workspace


class PluginCopier:
    """Copies a plugin into the empty directory `target`. `digest` covers each file's name, execute bit and contents."""

    def __init__(self, manifest: PluginManifest, target: Path, workspace: Workspace) -> None:
        self.digest = hashlib.sha256()
        self.file_count = self.size_bytes = 0
        self._manifest, self._source, self._target, self._workspace = (
            manifest,
            manifest.plugin.directory,
            target,
            workspace,
        )

    def copy_files(self) -> None:
        for item in self._manifest.files:
            if not os.path.lexists(self._source / item.as_text()):
                hint = "Correct `files`. Letter case counts, `/` separates the directories, and there are no patterns."
                raise item.build_error(f"the plugin has no file `{item.as_text()}`", hint)
        pending = list(dict.fromkeys([Path(MANIFEST_FILE), *(Path(item.as_text()) for item in self._manifest.files)]))
        visited = set(pending)
        while pending:
            name = pending.pop()
            try:
                child_paths = [entry for entry in self._copy_entry(name) if entry not in visited]
            except OSError as error:
                raise LeverError(f"cannot copy {self._source / name}: {error.strerror}") from None
            pending += child_paths
            visited.update(child_paths)
            if len(visited) > MAX_PLUGIN_ENTRIES:
                raise LeverError(
                    f"the plugin has more than {MAX_PLUGIN_ENTRIES} files and directories", "List fewer in `files`."
                )

    def _copy_entry(self, name: Path) -> list[Path]:
        """Copy a file, or create a directory and return its entries."""
        path, file_stat = self._source / name, os.lstat(self._source / name)
        if os.path.realpath(path) != str(path):
            raise LeverError(
                f"{path} is a link, or lies behind one", "A plugin ships only regular files. Put a copy there."
            )
        self._workspace.require_outside_workspace(path, MANIFEST_FILE, "the plugin's file")
        if stat.S_ISDIR(file_stat.st_mode):
            if self._target.is_relative_to(path):
                raise LeverError(f"{path} holds the instance", "List only the plugin's own files in `files`.")
            (self._target / name).mkdir(parents=True, exist_ok=True)
            return [name / entry for entry in sorted(os.listdir(path))]
        if not stat.S_ISREG(file_stat.st_mode):
            raise LeverError(f"{path} is not a regular file", "Remove it, or leave it out of `files`.")
        self._copy_file(name, file_stat)
        return []

    def _copy_file(self, name: Path, file_stat: os.stat_result) -> None:
        mode, content_hash = 0o755 if file_stat.st_mode & 0o111 else 0o644, hashlib.sha256()
        target, directory = self._target / name, open_directory_no_follow(self._source, self._source / name.parent)
        try:
            descriptor = os.open(name.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory)
        finally:
            os.close(directory)
        with open(descriptor, "rb") as source:
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("xb") as target_file:
                os.fchmod(target_file.fileno(), mode)
                while chunk := source.read(MIB):
                    self.size_bytes += len(chunk)
                    if max(self.size_bytes, file_stat.st_size) > MAX_PLUGIN_BYTES:
                        raise LeverError(
                            f"the plugin is larger than {MAX_PLUGIN_BYTES // MIB} MiB", "List less in `files`."
                        )
                    content_hash.update(chunk)
                    target_file.write(chunk)
        self.file_count += 1
        self.digest.update(b"%b\0%o\0%b" % (os.fsencode(name), mode, content_hash.digest()))
