"""Times lever-tool-whisper beside stock faster-whisper: both warm, with the same model, language and clips, in turns.

Usage: python -m bench.voice_whisper MODELS PEER_PYTHON
"""

import base64
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from lever.captool.testing import OWNER_CALLER_NAME, Client
from lever_tool_whisper import make_tool
from lever_tool_whisper.audio import read_wav
from lever_tool_whisper.dsp import SAMPLE_RATE_HZ
from tests.support.speech import SENTENCES as FEW
from tests.support.speech import compute_word_error_rate, encode_wav, synthesize_speech

_TARGET_SPEEDUP, _MAX_EXTRA_ERROR_POINTS, _NOISE_DB = 3, 2, 10
# Enough words that one of them is worth about a quarter of a point.
SENTENCES = [
    *FEW,
    "Could you check whether the latest invoice was paid, and remind the customer if it was not?",
    "The library closes early on holidays, so bring your books back before the end of the week.",
    "I would like a short summary of the meeting, with a list of who promised to do what.",
    "After the storm had passed, the farmers went out to see how much of the harvest was left.",
    "Move the old photographs into another folder, but do not delete anything without asking me.",
    "The doctor said that a little exercise every morning would help more than any medicine.",
    "We need a better name for this function, because nobody can tell what it really does.",
    "Our train was delayed for nearly an hour, and we missed the beginning of the concert.",
    "Find the orders that were never shipped, and explain why each of them is still waiting.",
    "He put the kettle on, opened the window, and sat down to read the letter once more.",
    "Before you publish the new version, make sure that the instructions are easy to follow.",
    "The children built a bridge out of paper and string, and it was stronger than expected.",
    "Tell me how the prices changed during the summer, and whether that trend will continue.",
    "There is a quiet restaurant around the corner where they serve fresh bread with every meal.",
    "If the server stops answering again, collect the messages and show me the most recent ones.",
    "Nobody in the office could remember the password, so the printer stayed silent all afternoon.",
    "Compare these designs carefully, and choose the one that will be simplest to maintain.",
    "The museum has a large collection of maps, some of which were drawn centuries ago.",
]
_PEER_SCRIPT = """
import base64, sys, numpy, faster_whisper
model = faster_whisper.WhisperModel(sys.argv[1], device="cpu", compute_type="int8", cpu_threads=int(sys.argv[2]))
for line in sys.stdin:
    samples = numpy.frombuffer(base64.b64decode(line)[44:], "<i2").astype("float32") / 32768
    print("".join(part.text for part in model.transcribe(samples, language="en")[0]), flush=True)
"""


def _compare_transcribers(name: str, clips: list[bytes], transcribers: list[Callable[[str], str]]) -> bool:
    texts: list[list[str]] = [[], []]
    times: list[list[float]] = [[], []]
    for clip in (base64.b64encode(clip).decode() for clip in clips):
        for transcribe, transcripts, durations in zip(transcribers, texts, times, strict=True):
            start = time.perf_counter()
            transcripts.append(transcribe(clip))
            durations.append(time.perf_counter() - start)
    lever_seconds, peer_seconds = map(statistics.median, times)
    errors = [100 * compute_word_error_rate(SENTENCES, transcripts) for transcripts in texts]
    print(
        f"{name}: lever {lever_seconds:.2f} s, {errors[0]:.1f}% word error; "
        f"faster-whisper {peer_seconds:.2f} s, {errors[1]:.1f}%; "
        f"{peer_seconds / lever_seconds:.1f} times faster (medians; lever's slowest {max(times[0]):.2f} s)"
    )
    return bool(peer_seconds / lever_seconds >= _TARGET_SPEEDUP and errors[0] <= errors[1] + _MAX_EXTRA_ERROR_POINTS)


def main(models: str, python: str) -> None:
    clean = [np.asarray(read_wav(clip, 30)) for clip in synthesize_speech(Path(models), SENTENCES)]
    random = np.random.default_rng(0)
    noisy = [clip + random.normal(0, clip.std() / 10 ** (_NOISE_DB / 20), len(clip)) for clip in clean]
    print(
        f"{len(clean)} clips of {statistics.mean(map(len, clean)) / SAMPLE_RATE_HZ:.1f} s; "
        f"noise is {_NOISE_DB} dB below speech"
    )
    command = [python, "-c", _PEER_SCRIPT, f"{models}/whisper-base", str(min(4, os.cpu_count() or 1))]
    with (
        Client(make_tool(["--models", models, "--language", "en"]), agent=OWNER_CALLER_NAME) as owner,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer,
    ):

        def transcribe_with_peer(clip: str) -> str:
            print(clip, file=peer.stdin, flush=True)
            return str(peer.stdout and peer.stdout.readline()) or sys.exit("faster-whisper stopped")

        transcribers: list[Callable[[str], str]] = [
            lambda clip: owner.call("dictate", {"audio": clip}).text,
            transcribe_with_peer,
        ]
        for transcribe in transcribers:
            transcribe(base64.b64encode(encode_wav(clean[0])).decode())
        targets_met = [
            _compare_transcribers(name, list(map(encode_wav, clips)), transcribers)
            for name, clips in (("clean", clean), ("noisy", noisy))
        ]
    if not all(targets_met):
        sys.exit(
            f"The target is {_TARGET_SPEEDUP} times faster, with word error within {_MAX_EXTRA_ERROR_POINTS} points."
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
