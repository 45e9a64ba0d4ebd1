"""The host paths that no sandbox sees through a mount of a directory above them."""

import contextlib
import os
import pwd
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from lever.common.errors import LeverError
from lever.common.limits.workspace import SCANNED_DIRECTORIES

STATE_DIRECTORY_NAME = ".lever-state"
_HOME_CREDENTIALS = """
    .ssh .aws .gnupg .azure .kube .docker .oci .password-store .pki .netrc .git-credentials .npmrc .pypirc .pgpass
    .my.cnf .vault-token .terraform.d/credentials.tfrc.json .cargo/credentials .cargo/credentials.toml .gem/credentials
    .m2/settings.xml .gradle/gradle.properties .cache/huggingface/token .claude.json .claude/.credentials.json
    .codex/auth.json .gemini/oauth_creds.json .local/share/opencode/auth.json .local/share/keyrings .mozilla
    .bash_history .zsh_history
"""
_CONFIG_CREDENTIALS = "gcloud gh glab-cli hub op rclone sops git/credentials google-chrome chromium lever"
# Large directories that programs fill, and in which nobody creates an instance.
_UNSEARCHED_NAME = re.compile(r"node_modules|site-packages|__pycache__|\.git|\.cache|\.npm|\.rustup|python3\.\d+t?")
# The distribution's own files. They are among the mounts whenever a program is installed under /usr.
_UNSEARCHED_PATH = re.compile(r"/usr/(bin|include|lib|lib64|libexec)")


def list_owner_homes() -> Iterator[str]:
    """Yield `$HOME`, and the home directory in the account database."""
    yield os.path.expanduser("~")
    with contextlib.suppress(KeyError):
        yield pwd.getpwuid(os.getuid()).pw_dir


def list_credential_paths() -> list[Path]:
    """Return the existing files and directories in which common programs keep the owner's credentials."""
    homes = set(list_owner_homes())
    config_homes = {f"{home}/.config" for home in homes} | set(filter(None, [os.environ.get("XDG_CONFIG_HOME")]))
    paths = [f"{home}/{name}" for home in homes for name in _HOME_CREDENTIALS.split()]
    paths += (f"{directory}/{name}" for directory in config_homes for name in _CONFIG_CREDENTIALS.split())
    return [Path(path) for path in paths if os.path.exists(path)]


def find_state_directories(top: Path, hidden: Collection[Path]) -> Iterator[Path]:
    """Yield the state directory of every instance below `top`, outside the `hidden` directories."""
    pending = [] if _UNSEARCHED_NAME.fullmatch(top.name) or _UNSEARCHED_PATH.fullmatch(str(top)) else [str(top)]
    skipped = set(map(str, hidden))
    for index, directory in enumerate(pending):
        if index > SCANNED_DIRECTORIES:
            message = f"{top} has more than {SCANNED_DIRECTORIES} directories to search for lever's state"
            raise LeverError(message, "Share a smaller directory.")
        with contextlib.suppress(OSError), os.scandir(directory) as entries:
            for entry in entries:
                if entry.name == STATE_DIRECTORY_NAME and os.path.exists(entry.path):  # `realpath` has no depth limit
                    yield Path(os.path.realpath(entry.path))
                elif entry.is_dir(follow_symlinks=False) and entry.path not in skipped:
                    pending += [] if _UNSEARCHED_NAME.fullmatch(entry.name) else [entry.path]
