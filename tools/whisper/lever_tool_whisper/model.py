"""The preloaded Whisper model.

Most inference time goes to the silence that pads a short clip to 30 s. A clip is therefore first decoded in a window
that just fits it, and again in the full window with a wider beam only if the result has low confidence or is
repetitive.
"""

import json
import os
import zlib
from dataclasses import dataclass
from pathlib import Path

import ctranslate2
import numpy as np
from tokenizers import Tokenizer

from lever.captool import LeverError
from lever_tool_whisper import dsp
from lever_tool_whisper.dsp import Samples
from lever_tool_whisper.limits import MAX_MODEL_THREADS, MAX_VOCABULARY_TOKENS

_MIN_WINDOW_SECONDS = 10  # in a shorter window, or with less silence after the clip, the model repeats itself
_PADDING_SECONDS = 2
_FAST_BEAM_SIZE, _FALLBACK_BEAM_SIZE = 1, 5
_CONFIDENT_LOG_PROB = -0.2  # mean token log probability above which the first result is accepted
_MIN_LOG_PROB = -1.0  # below this the text is dropped, if the no-speech probability is also high
_NO_SPEECH_THRESHOLD = 0.6
_MAX_TOKENS_PER_SECOND = 16  # faster than any human speech
_MAX_COMPRESSION_RATIO = 2.0  # the text's compression ratio


@dataclass(frozen=True, slots=True, repr=False)
class _DecodingResult:
    text: str
    score: float
    no_speech_probability: float
    is_repetitive: bool


class WhisperModel:
    """A loaded Whisper model. Not thread-safe."""

    def __init__(self, model_directory: Path, language: str, vocabulary: str) -> None:
        threads = min(MAX_MODEL_THREADS, os.cpu_count() or 1)
        self._whisper = ctranslate2.models.Whisper(str(model_directory), compute_type="int8", intra_threads=threads)
        self._tokenizer = Tokenizer.from_file(model_directory / "tokenizer.json").compile()
        self._tokens: list[str] = json.loads((model_directory / "vocabulary.json").read_bytes())
        self.bands: int = self._whisper.n_mels
        self._language = None if language == "auto" else f"<|{language}|>"
        known_languages = [
            self._tokens[id] for id in json.loads((model_directory / "config.json").read_bytes())["lang_ids"]
        ] or ["<|en|>"]
        if self._language not in (None, *known_languages):
            codes = ", ".join(sorted(token.strip("<|>") for token in known_languages))
            raise LeverError(f"the model has no language {language!r}", f"Give --language auto, or one of: {codes}.")
        self._prompt_tokens = self._encode_vocabulary(vocabulary)
        # the first run sets up its buffers
        self._decode_window(np.zeros((0, self.bands), np.float32), 1, _FAST_BEAM_SIZE)

    def transcribe(self, power: Samples) -> str:
        """Return the text of one segment of a recording, given its `compute_mel_power`."""
        window_seconds = min(
            max(_MIN_WINDOW_SECONDS, dsp.get_duration_seconds(power) + _PADDING_SECONDS), dsp.WINDOW_SECONDS
        )
        result = self._decode_window(power, window_seconds, _FAST_BEAM_SIZE)
        if result.is_repetitive or result.score < _CONFIDENT_LOG_PROB:
            result = self._decode_window(power, dsp.WINDOW_SECONDS, _FALLBACK_BEAM_SIZE)
        if result.no_speech_probability > _NO_SPEECH_THRESHOLD and (
            result.score < _MIN_LOG_PROB or result.is_repetitive
        ):
            return ""
        return result.text if any(map(str.isalnum, result.text)) else ""

    def _decode_window(self, power: Samples, window_seconds: int, beam_size: int) -> _DecodingResult:
        encoded = self._whisper.encode(ctranslate2.StorageView.from_array(dsp.compute_features(power, window_seconds)))
        prompt = [*self._prompt_tokens, "<|startoftranscript|>"]
        if self._whisper.is_multilingual:
            prompt += [self._language or self._whisper.detect_language(encoded)[0][0][0], "<|transcribe|>"]
        prompt.append("<|notimestamps|>")
        max_tokens = _MAX_TOKENS_PER_SECOND * (dsp.get_duration_seconds(power) + 1)
        length = min(448, 2 * max(max_tokens, len(prompt)))  # the library makes at most half of this many tokens
        (result,) = self._whisper.generate(
            encoded, [prompt], beam_size=beam_size, max_length=length, return_scores=True, return_no_speech_prob=True
        )
        ids = result.sequences_ids[0]
        text = self._tokenizer.decode(ids).strip()
        is_repetitive = len(ids) >= length // 2 - 1 or len(text.encode()) > _MAX_COMPRESSION_RATIO * len(
            zlib.compress(text.encode())
        )
        return _DecodingResult(text, result.scores[0], result.no_speech_prob, is_repetitive)

    def _encode_vocabulary(self, vocabulary: str) -> list[str]:
        """Encode the terms as a prompt of text that precedes the recording."""
        terms = ", ".join(filter(None, (" ".join(term.split()) for term in vocabulary.split(","))))
        if not terms:
            return []
        ids = self._tokenizer.encode(f" {terms}.", add_special_tokens=False).ids
        if len(ids) > MAX_VOCABULARY_TOKENS:
            raise LeverError(
                f"--vocabulary has {len(ids)} tokens, and the limit is {MAX_VOCABULARY_TOKENS}", "Give fewer terms."
            )
        return ["<|startofprev|>", *(self._tokens[id] for id in ids)]
