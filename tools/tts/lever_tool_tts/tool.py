"""The tool's ops and flags."""

import sys
from pathlib import Path

import msgspec

from lever.captool import Audio, Call, Flags, LeverError, Refused, Tool, escape_control_characters
from lever.captool.models import default_models, need_extra
from lever_tool_tts import limits, voice_files
from lever_tool_tts.phonemes import find_espeak

_DESCRIPTION = "Reads text aloud for the owner, with a neural voice on this machine."


class Voices(msgspec.Struct):
    current: str
    installed: list[str]


class Sentences(msgspec.Struct):
    sentences: list[str]


def make_tool(
    models: Path,
    name: str = voice_files.DEFAULT_VOICE,
    speed: float = 1.0,
    max_chars: int = limits.DEFAULT_MAX_TEXT_CHARS,
) -> Tool:
    """Load the voice and create the tool, or raise LeverError naming what is missing."""
    need_extra("markdown_it", "numpy", "onnxruntime")
    find_espeak()
    directory = voice_files.get_voice_directory(models, name).verify()
    from lever_tool_tts.sentences import split_sentences as split
    from lever_tool_tts.voice import Voice

    voice, tool = Voice(directory, speed), Tool("tts", _DESCRIPTION)
    voice.synthesize_wav(["Ready."])  # the first run is the slow one, and shows that espeak-ng has the language

    @tool.op(read_only=True)
    def voices() -> Voices:
        """Name the voice that reads aloud for the owner, and those that are installed."""
        return Voices(name, voice_files.list_installed_voices(models))

    @tool.op(owner_only=True)
    def sentences(text: str) -> Sentences:
        """Make Markdown fit to speak, in pieces for `speak`."""
        _check_length(text, max_chars, "Send less, or raise --max-chars.")
        return Sentences(split(text, quick_start=True))

    @tool.op(owner_only=True)
    def speak(call: Call, text: str) -> Audio:
        """Say a sentence or a short text, as WAV."""
        max_length = min(max(max_chars, limits.MAX_SENTENCE_CHARS), limits.MAX_SPEAK_CHARS)
        _check_length(text, max_length, "Split it with `sentences`, and speak one at a time.")
        try:
            return Audio(voice.synthesize_wav(split(text), lambda: call.cancelled), "audio/wav")
        except LeverError as error:  # only the owner reads it
            raise Refused(f"{error.message}. {error.hint}") from None

    return tool


def _check_length(text: str, max_length: int, hint: str) -> None:
    if len(text) > max_length:
        raise Refused(f"text_too_long: The text has {len(text)} characters, and the limit is {max_length}. {hint}")


def main() -> None:
    flags = Flags("lever-tool-tts", f"{_DESCRIPTION} A lever broker starts it: see broker.tools in lever.yaml.")
    flags.add_argument(
        "--models", type=Path, default=default_models(), metavar="DIR", help="the directory of voice files"
    )
    flags.add_argument("--voice", default=voice_files.DEFAULT_VOICE, metavar="NAME", help="a Piper voice (%(default)s)")
    flags.add_argument("--speed", type=float, default=1.0, metavar="X", help="times the voice's own speed (1)")
    flags.add_argument(
        "--max-chars",
        type=int,
        default=limits.DEFAULT_MAX_TEXT_CHARS,
        metavar="N",
        help="the longest text (%(default)s)",
    )
    flags.add_argument("--fetch", action="store_true", help="download the voice, and exit")
    options = flags.parse_args()
    if not limits.MIN_SPEED <= options.speed <= limits.MAX_SPEED:
        flags.error(f"--speed must be from {limits.MIN_SPEED:g} to {limits.MAX_SPEED:g}")
    if not 1 <= options.max_chars <= limits.MAX_TEXT_CHARS:
        flags.error(f"--max-chars must be from 1 to {limits.MAX_TEXT_CHARS}")
    try:
        if options.fetch:
            print(
                f"The voice {options.voice} is in "
                f"{escape_control_characters(str(voice_files.fetch_voice(options.models, options.voice)))}"
            )
            return
        tool = make_tool(options.models, options.voice, options.speed, options.max_chars)
    except LeverError as error:
        sys.exit(f"lever-tool-tts: {escape_control_characters(error.message)}. {escape_control_characters(error.hint)}")
    tool.run()
