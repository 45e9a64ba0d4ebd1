"""Synthesized speech for tests and benchmarks, and a word error rate for transcripts."""

import io
import re
import wave

import numpy as np

from lever.captool.testing import OWNER_CALLER_NAME, Client
from lever_tool_tts import make_tool

SENTENCES = [
    "Please send the report to the whole team before lunch, and ask them to read it today.",
    "The weather was cold this morning, so we stayed inside and finished the work early.",
    "Open the second file and tell me which of the changes still need a careful review.",
    "She walked along the river until the small village came into view behind the trees.",
    "When the tests have passed, write a short note about what you found in the database.",
    "My brother bought a new house near the station because he travels every single week.",
]


def synthesize_speech(models, sentences):
    """Return each sentence as WAV bytes."""
    with Client(make_tool(models), agent=OWNER_CALLER_NAME) as owner:
        return [owner.call("speak", {"text": text}).audio.data for text in sentences]


def encode_wav(samples):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 16_000, 0, "NONE", ""))
        writer.writeframes((np.clip(samples, -1, 1) * 32767).astype("<i2").tobytes())
    return file.getvalue()


def compute_word_error_rate(reference, hypothesis):
    """Return substitutions, insertions and deletions as a fraction of the words in `reference`."""
    reference, hypothesis = (re.findall(r"[\w']+", " ".join(texts).lower()) for texts in (reference, hypothesis))
    row = list(range(len(hypothesis) + 1))
    for reference_word in reference:
        previous_row, row = row, [row[0] + 1]
        for index, hypothesis_word in enumerate(hypothesis):
            row.append(
                min(previous_row[index] + (reference_word != hypothesis_word), previous_row[index + 1] + 1, row[-1] + 1)
            )
    return row[-1] / len(reference)
