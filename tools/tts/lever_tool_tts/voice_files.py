"""Locates and downloads Piper voice files."""

import re
from pathlib import Path

from lever.captool import LeverError
from lever.captool.models import HASHES, ModelFolder, download

DEFAULT_VOICE = "en_US-ljspeech-medium"
MODEL_FILE, SETTINGS_FILE = "voice.onnx", "voice.json"
_REPO = "rhasspy/piper-voices"
_PREFIX = "piper-"  # other tools store their models in the same directory
_NAME = re.compile(r"(([a-z]{2,3})_[A-Z]{2})-(\w+)-(x_low|low|medium|high)", re.ASCII)


def get_voice_directory(models: Path, voice: str) -> ModelFolder:
    _get_repo_path(voice)
    return ModelFolder(models, _PREFIX + voice)


def list_installed_voices(models: Path) -> list[str]:
    return sorted(path.parent.name.removeprefix(_PREFIX) for path in models.expanduser().glob(f"{_PREFIX}*/{HASHES}"))


def fetch_voice(models: Path, voice: str) -> Path:
    """Download the voice, unless it is already installed and intact."""
    target, model = get_voice_directory(models, voice), f"{_get_repo_path(voice)}/{voice}.onnx"
    if target.is_ready():
        return target.path
    return target.install({SETTINGS_FILE: download(_REPO, f"{model}.json"), MODEL_FILE: download(_REPO, model)})


def _get_repo_path(voice: str) -> str:
    if (name := _NAME.fullmatch(voice)) is None:
        raise LeverError(f"{voice!r} is not a valid Piper voice name", f"Give --voice a name like {DEFAULT_VOICE}.")
    locale, language, speaker, quality = name.groups()
    return f"{language}/{locale}/{speaker}/{quality}"
