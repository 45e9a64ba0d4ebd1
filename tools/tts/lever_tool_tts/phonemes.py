"""Phonemes from the `espeak-ng` program. Its library is under the GPL, so it is never loaded here.

Text is passed on standard input, with SSML off, after removal of what espeak-ng would read as commands: control
characters, and the brackets of `[[phonemes]]`.
"""

import re
import shutil
import subprocess
import unicodedata

from lever.captool import LeverError
from lever_tool_tts.limits import ESPEAK_TIMEOUT_SECONDS

_COMMAND_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\[\]]")
# A mark ends a clause only before a space, so 3.14, 1,000 and 12:30 stay whole. A full stop does so only at the end.
_CLAUSE_END = re.compile(r"([,;:!?](?=[\"')”]? )|[.,;:!?](?=[\"')”]?$)|—| [–-] |(?<= )\(|\)(?= ))")
_OTHER_LANGUAGE = re.compile(r"\([a-z0-9-]+\)")
_WORD = re.compile(r"[^\W_]")


def find_espeak() -> str:
    if (program := shutil.which("espeak-ng")) is None:
        hint = "Install it (`apt install espeak-ng`, `dnf install espeak-ng` or `brew install espeak-ng`)"
        raise LeverError("the program espeak-ng is not on PATH", f"{hint}, then run `lever reload`.")
    return program


def phonemize_sentence(sentence: str, language: str) -> str:
    """IPA, one code point to a phoneme, with the punctuation that espeak-ng drops restored."""
    parts = _CLAUSE_END.split(" ".join(_COMMAND_CHARACTERS.sub(" ", sentence).split()))
    marks = [mark if mark in ".,;:!?" else "," for mark in parts[1::2]]
    clauses = [(clause, mark) for clause, mark in zip(parts[::2], [*marks, ""], strict=True) if _WORD.search(clause)]
    # espeak-ng outputs an empty line for an empty line, which separates the clauses.
    transcriptions = _run_espeak("\n\n".join(clause for clause, _ in clauses), language).split("\n\n")
    if len(transcriptions) != len(clauses):  # a clause with a silent part
        transcriptions = [_run_espeak(clause, language) for clause, _ in clauses]
    punctuated = (
        " ".join(transcription.split()) + mark for transcription, (_, mark) in zip(transcriptions, clauses, strict=True)
    )
    return unicodedata.normalize("NFD", _OTHER_LANGUAGE.sub("", " ".join(punctuated)))


def _run_espeak(lines: str, language: str) -> str:
    """No error quotes its output, which may quote the text."""
    command = [find_espeak(), "-q", "--ipa", "-b", "1", "-v", language]
    try:
        result = subprocess.run(
            command, input=f"{lines}\n".encode(), capture_output=True, timeout=ESPEAK_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise LeverError(f"espeak-ng did not finish within {ESPEAK_TIMEOUT_SECONDS:g} s", "Try again.") from None
    if result.returncode:
        hint = f"Check that `espeak-ng --voices` lists {language}, or install it again."
        raise LeverError(f"espeak-ng exited with status {result.returncode}", hint)
    return result.stdout.decode(errors="replace").strip()
