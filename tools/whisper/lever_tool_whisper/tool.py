"""The ops of lever-tool-whisper. Neither audio nor text is stored or logged, and only --fetch downloads."""

import base64
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from lever.captool import AgentFiles, Call, LeverError, Refused, Tool, escape_control_characters
from lever.captool.models import need_extra
from lever_tool_whisper.limits import MAX_BYTES_PER_SECOND, MAX_METADATA_BYTES
from lever_tool_whisper.priority_lock import PriorityLock
from lever_tool_whisper.settings import DESCRIPTION, Settings, parse_settings

_REQUIRED_MODULES = ("ctranslate2", "numpy", "tokenizers")
_SHARED_MEMORY_DIRECTORY = Path("/dev/shm")
_TRANSCRIBE_DESCRIPTION = """Turn the speech in an audio file into text. Silence gives empty text.

First save the file in .lever-files/whisper/ at the top of your own directory (/workspace in a lever jail). It may be
WAV, MP3, M4A, Ogg, Opus, FLAC or WebM, and at most {max_seconds} seconds long.

Args:
    file: The name of the file in .lever-files/whisper/, with no directory.
"""


def make_tool(arguments: Sequence[str] | None = None) -> Tool:
    """Create the tool for these flags, with its model loaded, or raise LeverError."""
    return _build_tool(parse_settings(arguments))


def main() -> None:
    settings = parse_settings(None)
    try:
        if settings.fetch:
            _fetch_model(settings)
            return
        tool = _build_tool(settings)
    except LeverError as error:
        # One line, since `lever status` shows the end of a tool's output.
        sys.exit(
            f"lever-tool-whisper: {escape_control_characters(error.message)}. {escape_control_characters(error.hint)}"
        )
    tool.run()


def _build_tool(settings: Settings) -> Tool:
    files = AgentFiles(settings.tree, "whisper") if settings.tree else None
    need_extra(*_REQUIRED_MODULES)
    from lever_tool_whisper.transcriber import Transcriber

    transcriber = Transcriber(settings)
    max_bytes = settings.max_seconds * MAX_BYTES_PER_SECOND + MAX_METADATA_BYTES
    agent_locks: dict[str, PriorityLock] = {}

    def transcribe(call: Call, file: str) -> str:
        if files is None:
            raise Refused("no_tree: This tool takes no files. Ask the owner to give it --tree.")
        # One file at a time per agent bounds memory use and shares the model fairly between agents.
        with agent_locks.setdefault(call.agent, PriorityLock()).acquire(call):
            with files.copy(call, file, max_bytes=max_bytes, scratch=_find_scratch_directory(max_bytes)) as copy:
                data = copy.read_bytes()
            return transcriber.transcribe(call, data, high_priority=False)

    def dictate(call: Call, audio: str) -> str:
        """Turn the owner's speech into text, ahead of any agent's file.

        Args:
            audio: A recording, in base64.
        """
        try:
            data = base64.b64decode(audio, validate=True)
        except ValueError:
            raise Refused("not_audio: The audio is not in base64.") from None
        return transcriber.transcribe(call, data, high_priority=True)

    transcribe.__doc__ = _TRANSCRIBE_DESCRIPTION.format(max_seconds=settings.max_seconds)
    tool = Tool("whisper", DESCRIPTION)
    tool.op(transcribe, read_only=True)
    tool.op(dictate, owner_only=True)
    return tool


def _find_scratch_directory(size: int) -> Path | None:
    """Return an in-memory directory with `size` bytes free, if any, so that a file's copy never reaches a disk."""
    if not os.access(_SHARED_MEMORY_DIRECTORY, os.W_OK):
        return None
    filesystem_stats = os.statvfs(_SHARED_MEMORY_DIRECTORY)
    return _SHARED_MEMORY_DIRECTORY if filesystem_stats.f_bavail * filesystem_stats.f_frsize > size else None


def _fetch_model(settings: Settings) -> None:
    need_extra(*_REQUIRED_MODULES, "huggingface_hub", "safetensors")
    from lever_tool_whisper.convert import fetch_model

    if not settings.model_directory.is_ready():
        fetch_model(settings.model_directory)
    print(f"{settings.model_directory.name} is in {escape_control_characters(str(settings.model_directory.path))}")
