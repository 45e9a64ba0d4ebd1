"""The key with which a broker and a service host authenticate each other: generated on first use, never replaced."""

import contextlib
import os

from lever.auth.pki.pinned_keys import LinkKey, generate_link_key
from lever.common.errors import LeverError
from lever.common.files import write_atomic
from lever.store.state_paths import StatePaths


def load_link_key(state_paths: StatePaths) -> LinkKey:
    """Load the key, generating it if absent. No lock is needed: concurrent processes all use the first key written."""
    path = state_paths.link_key
    try:
        if not path.exists():
            state_paths.create_directories()
            temporary_path = path.with_suffix(f".{os.getpid()}")
            write_atomic(temporary_path, generate_link_key())
            try:
                with contextlib.suppress(FileExistsError):
                    os.link(temporary_path, path)
            finally:
                temporary_path.unlink()
        return LinkKey(path)
    except (OSError, ValueError) as error:
        reason = (error.strerror if isinstance(error, OSError) else None) or "the file is corrupt"
        hint = "Check that you own the file. If it is corrupt, restore it, or delete it and pair again."
        raise LeverError(f"cannot use the key {path}: {reason}", hint) from None
