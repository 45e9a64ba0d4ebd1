"""Keeps a sandbox's private copy of a git config file in step with the real one.

Git writes its config by renaming a lock file over it, which a read-only mount refuses. It does follow a symlink first.
So the sandbox sees a symlink to a private copy, and only harmless changes are merged from there into the real file.
"""

import contextlib
import os
from collections.abc import Iterator

import msgspec

from lever.sandbox.workspace import nofollow
from lever.sandbox.workspace.disarm import choose_disarmed_path, describe_disarmed
from lever.sandbox.workspace.git_config import (
    Key,
    apply_changes,
    diff_settings,
    is_format_key,
    is_harmless,
    parse_settings,
)

_FORMAT_VERSION = Key("core", None, "repositoryformatversion")
_BACKUP_SUFFIX = ".lever-backup"


class ConfigCopy(msgspec.Struct):
    """`real_content` and `private_content` are those of the last merge, and are the base of the next."""

    real_path: str
    private_path: str
    original_content: bytes
    real_content: bytes
    private_content: bytes
    rejected_keys: set[str] = set()
    merged_keys: set[str] = set()

    def merge_changes(self, *, ignore_locks: bool = False) -> bool:
        """Merge in both directions, and return whether either file had changed.

        Raises:
            FileExistsError: Git holds the lock of a file that has to be written.
            ValueError: A file has invalid syntax.
        """
        real, private = nofollow.read_file(self.real_path), nofollow.read_file(self.private_path)
        if real is None or private is None or (real, private) == (self.real_content, self.private_content):
            return False
        real_settings, private_base = parse_settings(real), parse_settings(self.private_content)
        owner_changes = diff_settings(parse_settings(self.real_content), real_settings)
        accepted, private_settings = {}, parse_settings(private)
        is_erased = _FORMAT_VERSION in real_settings and _FORMAT_VERSION not in private_settings
        for key, values in diff_settings(private_base, private_settings).items():
            if key in owner_changes or values == real_settings.get(key, []):
                continue
            is_mergeable = not is_erased and not is_format_key(key)
            if is_mergeable and all(is_harmless(key, value) for value in (*values, *real_settings.get(key, ()))):
                accepted[key] = values
            else:
                self.rejected_keys.add(str(key))
        with contextlib.ExitStack() as locks:
            for path, content, changes in (
                (self.real_path, real, accepted),
                (self.private_path, private, owner_changes),
            ):
                if changes and not ignore_locks:
                    locks.enter_context(_lock_config(path, content))
            if accepted:
                real = apply_changes(real, accepted)
                _overwrite_file(self.real_path, real)
                self.merged_keys.update(map(str, accepted))
            if owner_changes:
                private = apply_changes(private, owner_changes)
                nofollow.replace_file(self.private_path, private)
        self.real_content, self.private_content = real, private
        return True

    def keep_overwritten_settings(self) -> str | None:
        """If a merge has changed a remote's URL or the identity, save the original file and return a message."""
        if not self.merged_keys:
            return None
        original = parse_settings(self.original_content)
        remotes = {key.subsection for key in original if key.section == "remote"}
        keys = [
            str(key)
            for key in diff_settings(original, parse_settings(self.real_content))
            if (key.section == "user" and key in original)
            or (key.section == "remote" and key.subsection in remotes and key.name.endswith("url"))
            or (key.name in ("pushdefault", "pushremote"))
        ]
        if not (keys := [key for key in keys if key in self.merged_keys]):
            return None
        backup_path = choose_disarmed_path(self.real_path, _BACKUP_SUFFIX)
        nofollow.replace_file(backup_path, self.original_content)
        return f"the sandbox changed {', '.join(keys)[:200]} in {self.real_path}. The earlier file is {backup_path}."

    def keep_rejected_changes(self) -> str | None:
        """If the private copy has settings that were not merged, save it beside the real file and return a message."""
        private = nofollow.read_file(self.private_path) or self.private_content
        try:
            changes = diff_settings(parse_settings(self.real_content), parse_settings(private))
            detail = ", ".join(str(key) for key in changes if str(key) in self.rejected_keys)
        except ValueError:
            detail = "invalid syntax" if private != self.private_content else ""
        if not detail:
            return None
        kept_path = choose_disarmed_path(self.real_path)
        nofollow.replace_file(kept_path, private)
        return describe_disarmed(self.real_path, kept_path, detail)


@contextlib.contextmanager
def _lock_config(path: str, expected_content: bytes) -> Iterator[None]:
    """Hold git's own lock on `path`. Raises FileExistsError if git holds it, or has changed the file meanwhile."""
    with nofollow.open_parent(f"{path}.lock") as (parent, name):
        os.close(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent))
        try:
            if nofollow.read_file(path) != expected_content:
                raise FileExistsError(f"{path} changed before it was locked")
            yield
        finally:
            os.unlink(name, dir_fd=parent)


def _overwrite_file(path: str, content: bytes) -> None:
    """Write in place, because a rename would detach the mounts that cover `path` in every sandbox."""
    with open(nofollow.open_path(path, os.O_WRONLY), "wb") as file:
        file.write(content)
        file.truncate()
