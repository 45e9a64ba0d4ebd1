"""A tool's ML models: downloaded once at the owner's request, and verified against recorded hashes at every start.

Only `download` uses the network. A model directory is installed atomically, so an interrupted download leaves no
partial model.
"""

import hashlib
import importlib.util
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import msgspec

from lever.common.errors import LeverError

HASHES = "sha256.json"
_FETCH_HINT = "Run `lever voice fetch`, then `lever reload`."
_MODEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")


def default_models() -> Path:
    """Return the models directory. No variable overrides it, because the broker and the owner's shell must
    agree on it.
    """
    return Path.home() / ".local/share/lever/models"


def need_extra(*modules: str, extra: str = "voice") -> None:
    """Raise LeverError unless `modules` can be imported. Call it before importing them: it also disables their
    telemetry.
    """
    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise LeverError(
            f"the `{extra}` extra is not installed (no {', '.join(missing)})",
            f"In lever's source directory, run `make install`, or `{sys.executable} -m pip install '.[{extra}]'`.",
        )


class ModelFolder:
    """The files of one model, in `path`."""

    def __init__(self, root: Path, name: str) -> None:
        if not _MODEL_NAME.fullmatch(name):
            raise LeverError(f"{name!r} is not a valid model name", "Use letters, digits, `.`, `_` and `-`.")
        self.name = name
        self.path = root.expanduser().absolute() / name

    def verify(self) -> Path:
        """Return the directory if its contents match the recorded hashes. Otherwise raise LeverError."""
        try:
            recorded = msgspec.json.decode((self.path / HASHES).read_bytes(), type=dict[str, str])
            actual = _hash_files(self.path)
        except FileNotFoundError:
            raise LeverError(f"the model {self.name} is not in {self.path.parent}", _FETCH_HINT) from None
        except msgspec.DecodeError:
            raise LeverError(f"{self.path / HASHES} is corrupt", _FETCH_HINT) from None
        except OSError as error:
            raise LeverError(f"cannot read {error.filename}: {error.strerror}", "Check --models.") from None
        if changed := sorted({name for name, _ in recorded.items() ^ actual.items()}):
            raise LeverError(f"{self.path / changed[0]} does not match the hashes recorded for the model", _FETCH_HINT)
        return self.path

    def is_ready(self) -> bool:
        try:
            self.verify()
        except LeverError:
            return False
        return True

    def install(self, files: Mapping[str, Path | bytes]) -> Path:
        """Replace the directory's contents with `files`, and record their hashes."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.path.parent, prefix=".fetch-") as scratch:
                staging_directory = Path(scratch, "new")
                staging_directory.mkdir()
                for name, source in files.items():
                    if isinstance(source, bytes):
                        (staging_directory / name).write_bytes(source)
                    else:
                        shutil.copyfile(source, staging_directory / name)
                (staging_directory / HASHES).write_bytes(
                    msgspec.json.format(msgspec.json.encode(_hash_files(staging_directory)))
                )
                if (self.path / HASHES).exists():  # never remove a directory that lever did not create
                    self.path.rename(Path(scratch, "old"))
                staging_directory.rename(self.path)
        except OSError as error:
            raise LeverError(
                f"cannot write {self.path}: {error.strerror}",
                "Remove that path, or choose another directory with --models.",
            ) from None
        return self.verify()


def download(repo: str, filename: str, *, sha256: str | None = None) -> Path:
    """Get a file from the Hugging Face hub into its cache, with a progress bar. It must have `sha256`, if given."""
    need_extra("huggingface_hub")
    from huggingface_hub import hf_hub_download

    for force_download in (False, True):  # the cached copy may be corrupt
        try:
            path = Path(hf_hub_download(repo, filename, token=False, force_download=force_download))
        except Exception as error:  # the hub's client raises exceptions from several libraries
            message = str(error).strip().partition("\n")[0] or type(error).__name__
            raise LeverError(
                f"cannot download {filename} of {repo}: {message}", "Check the name and the network, then try again."
            ) from None
        # The cache names a large file after the SHA-256 that the hub gave for it.
        blob = path.resolve().name
        expected = sha256 or (blob if re.fullmatch("[0-9a-f]{64}", blob) else None)
        if expected is None or _hash_file(path) == expected:
            return path
    raise LeverError(f"{filename} of {repo} does not have the SHA-256 {expected}", "Try again, or update lever.")


def _hash_files(directory: Path) -> dict[str, str]:
    return {path.name: _hash_file(path) for path in sorted(directory.iterdir()) if path.name != HASHES}


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
