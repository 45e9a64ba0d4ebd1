"""Secrets, one per file, encrypted with AES-256-GCM under one key in the state directory.

Files are replaced atomically and the key is never replaced, so any process may read and write without a lock. Each
file is bound to its name: a modified or copied file does not decrypt.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from lever.common.errors import LeverError
from lever.common.files import ensure_private_directory, write_atomic
from lever.common.limits import KIB
from lever.common.limits.secrets import MAX_STORED_SECRET_BYTES
from lever.config.yaml_nodes import NAME_RULE, is_valid_name
from lever.store.state_paths import StatePaths

_INTERNAL_NAME = re.compile(r"lever\.[a-z0-9_.-]{1,128}")
_MAGIC = b"lever-secret "
_HEADER = _MAGIC + b"1\n"  # the format's version; then the nonce, the ciphertext and its tag
_KEY_BYTES = 32
_NONCE_BYTES = 12


def validate_secret_name(name: str) -> None:
    """Raise LeverError if the owner may not use `name`. The message omits it, since it may be a misplaced
    secret value.
    """
    if name.partition(".")[0] == "lever":
        raise LeverError("the name `lever`, and names that start with `lever.`, are reserved", "Choose another name.")
    if not is_valid_name(name):
        raise LeverError("invalid secret name", NAME_RULE)


class SecretStore:
    def __init__(self, state_paths: StatePaths) -> None:
        self.state_paths = state_paths

    def get(self, name: str) -> str | None:
        path = self._get_path(name)
        with _translate_os_errors(path):
            try:
                data = path.read_bytes()
            except FileNotFoundError:
                return None
        if data.startswith(_MAGIC) and not data.startswith(_HEADER):
            raise LeverError(f"{path} has a format that this version of lever does not support", "Upgrade lever.")
        nonce, ciphertext = data[len(_HEADER) :][:_NONCE_BYTES], data[len(_HEADER) + _NONCE_BYTES :]
        try:
            return self._load_cipher().decrypt(nonce, ciphertext, data[: len(_HEADER)] + name.encode()).decode()
        except (InvalidTag, ValueError):
            message = f"the secret `{name}` is corrupt, or was stored under another {self.state_paths.secrets_key.name}"
            raise LeverError(message, "Restore both from a backup, or store the secret again.") from None

    def set(self, name: str, value: str) -> None:
        path, data = self._get_path(name), value.encode()
        if len(data) > MAX_STORED_SECRET_BYTES:
            raise LeverError(f"the secret `{name}` is larger than {MAX_STORED_SECRET_BYTES // KIB} KiB", "Shorten it.")
        self.state_paths.create_directories()
        with _translate_os_errors(path):
            ensure_private_directory(path.parent)
            self._ensure_key()
            nonce = os.urandom(_NONCE_BYTES)
            write_atomic(path, _HEADER + nonce + self._load_cipher().encrypt(nonce, data, _HEADER + name.encode()))

    def remove(self, name: str) -> bool:
        """Delete the secret, and return whether it existed."""
        path = self._get_path(name)
        with _translate_os_errors(path):
            try:
                path.unlink()
            except FileNotFoundError:
                return False
        return True

    def read_ciphertext(self, name: str) -> bytes | None:
        """Return the secret's file as stored, even if it does not decrypt, or None if there is none."""
        path = self._get_path(name)
        with _translate_os_errors(path):
            return path.read_bytes() if path.exists() else None

    def restore_ciphertext(self, name: str, ciphertext: bytes | None) -> None:
        """Restore the file that `read_ciphertext` returned."""
        if ciphertext is None:
            self.remove(name)
            return
        with _translate_os_errors(path := self._get_path(name)):
            write_atomic(path, ciphertext)

    def list_names(self) -> list[str]:
        """Return the names of the owner's secrets, excluding lever's internal ones."""
        directory = self.state_paths.secrets
        with _translate_os_errors(directory):
            return sorted(filter(is_valid_name, os.listdir(directory))) if directory.exists() else []

    def _get_path(self, name: str) -> Path:
        if not _INTERNAL_NAME.fullmatch(name):
            validate_secret_name(name)
        return self.state_paths.secrets / name

    def _ensure_key(self) -> None:
        path = self.state_paths.secrets_key
        if path.exists():
            return
        temporary_path = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
        write_atomic(temporary_path, os.urandom(_KEY_BYTES))
        try:
            # Unlike a rename, a link never overwrites, so concurrent first writers all use the same key.
            with contextlib.suppress(FileExistsError):
                os.link(temporary_path, path)
        finally:
            temporary_path.unlink()

    def _load_cipher(self) -> AESGCM:
        path = self.state_paths.secrets_key
        with _translate_os_errors(path):
            key = path.read_bytes() if path.exists() else b""
        if len(key) != _KEY_BYTES:
            hint = "Restore it from a backup, or delete it and store each secret again."
            raise LeverError(f"the secrets' key {path} is missing or corrupt", hint)
        return AESGCM(key)


@contextlib.contextmanager
def _translate_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        hint = "Check that you own the path and that its disk has free space."
        raise LeverError(f"cannot use {path}: {error.strerror}", hint) from error
