"""The flags of lever-tool-whisper."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lever.captool import Flags
from lever.captool.models import ModelFolder, default_models
from lever_tool_whisper.limits import DEFAULT_MAX_AUDIO_SECONDS, MAX_AUDIO_SECONDS

DESCRIPTION = "Turns speech into text, on this machine."
_SIZES = ("tiny", "base", "small", "medium")
MODELS = (*_SIZES, *(f"{size}.en" for size in _SIZES), "large-v3", "large-v3-turbo")


@dataclass(frozen=True, slots=True)
class Settings:
    tree: Path | None
    models: Path
    model: str
    language: str
    vocabulary: str
    max_seconds: int
    fetch: bool

    @property
    def model_directory(self) -> ModelFolder:
        return ModelFolder(self.models, f"whisper-{self.model}")


def parse_settings(arguments: Sequence[str] | None) -> Settings:
    flags = Flags("lever-tool-whisper", DESCRIPTION)
    add = flags.add_argument
    add("--tree", type=Path, metavar="DIR", help="the `tree` of lever.yaml; without it, agents can send no files")
    add("--models", type=Path, default=default_models(), metavar="DIR", help="default: %(default)s")
    add("--model", type=str.lower, choices=MODELS, default="base", help="default: %(default)s")
    add("--language", type=str.lower, default="auto", metavar="CODE", help="such as en or de; default: %(default)s")
    add("--vocabulary", default="", metavar="WORDS", help="names and terms to expect, with commas between")
    add(
        "--max-seconds",
        type=int,
        default=DEFAULT_MAX_AUDIO_SECONDS,
        metavar="N",
        help="the longest recording; default: %(default)s",
    )
    add("--fetch", action="store_true", help="download and convert the model, then exit")
    settings = Settings(**vars(flags.parse_args(arguments)))
    if not 1 <= settings.max_seconds <= MAX_AUDIO_SECONDS:
        flags.error(f"--max-seconds must be from 1 to {MAX_AUDIO_SECONDS}")
    if settings.tree and settings.model_directory.path.resolve().is_relative_to(settings.tree.resolve()):
        flags.error(
            f"{settings.models} is inside the workspace, where agents can write. Name another directory with --models."
        )
    return settings
