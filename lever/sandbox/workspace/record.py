"""What one sandbox's protection keeps in the state directory, so that any process can finish it."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import msgspec

from lever.common.files import remove_tree
from lever.common.limits.workspace import REPORT_MESSAGES
from lever.common.text import escape_control_characters
from lever.sandbox.workspace import nofollow
from lever.sandbox.workspace.baseline import Baseline
from lever.sandbox.workspace.config_copy import ConfigCopy
from lever.sandbox.workspace.directory_copy import DirectoryCopy
from lever.sandbox.workspace.git_history import RepositoryState
from lever.sandbox.workspace.scope import Scope

EMPTY_FILE, EMPTY_DIRECTORY = "empty-file", "empty-directory"


class Record(msgspec.Struct):
    scope: Scope
    baseline: Baseline
    copies: list[ConfigCopy]
    hidden: list[str]
    mounted_inodes: dict[str, int]  # of each path that a read-only mount covers
    # The paths that were mounted before the sandbox could open them, so that any change to them is the owner's.
    trusted_paths: set[str]
    directory_copies: list[DirectoryCopy] = []
    repositories: dict[str, RepositoryState] = {}  # by git directory, as are `placeholders`
    placeholders: dict[str, list[str]] = {}


class RecordDirectory:
    """Holds a record until its final sweep, and a report until the owner has been shown it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.read_only_directory = path / "read-only"
        self.config_directory = path / "git"
        self.copies_directory = path / "copies"
        self.backup_directory = path.parent / "backups" / path.name
        self._record_path, self._report_path = path / "record.json", path / "report"
        self._message_count = 0

    def save_record(self, record: Record) -> None:
        # Unlike msgspec, `json` encodes the surrogates of a file name that is not UTF-8.
        nofollow.replace_file(str(self._record_path), json.dumps(msgspec.to_builtins(record)).encode())

    def load_record(self) -> Record | None:
        try:
            return msgspec.convert(json.loads(self._record_path.read_bytes()), Record)
        except (FileNotFoundError, ValueError, msgspec.ValidationError):
            return None

    def delete_record(self) -> None:
        self._record_path.unlink(missing_ok=True)

    def delete_directory(self) -> None:
        """Delete the directory as far as possible. A sandbox can nest directories in it deeper than Python recurses."""
        shutil.rmtree(self.read_only_directory, ignore_errors=True)
        with contextlib.suppress(RecursionError):
            remove_tree(self.path)

    def append_message(self, message: str) -> None:
        """Add a line to the report. A full disk must not stop a sweep, so a failure is ignored."""
        self._message_count += 1
        if self._message_count == REPORT_MESSAGES:
            message = "more files were disarmed. To list them, search for the name *.lever-disarmed."
        if self._message_count <= REPORT_MESSAGES:
            with contextlib.suppress(OSError), self._report_path.open("ab") as file:
                file.write(os.fsencode(f"{escape_control_characters(message)}\n"))

    def read_messages(self) -> list[str]:
        return os.fsdecode(nofollow.read_file(str(self._report_path)) or b"").split("\n")[:-1]
