"""A Piper voice, kept loaded on onnxruntime. Text and audio stay in memory."""

import io
import textwrap
import threading
import wave
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
import onnxruntime

from lever.captool import LeverError, Refused
from lever_tool_tts.limits import MAX_INFERENCE_PHONEMES, MAX_SPEAK_PHONEMES
from lever_tool_tts.phonemes import phonemize_sentence
from lever_tool_tts.voice_files import MODEL_FILE, SETTINGS_FILE

_PAUSE_SECONDS = 0.15  # after a sentence
_PEAK_AMPLITUDE = 0.9 * 32767


class _Audio(msgspec.Struct):
    sample_rate: int


class _Espeak(msgspec.Struct):
    voice: str


class _Inference(msgspec.Struct):
    noise_scale: float = 0.667
    length_scale: float = 1.0
    noise_w: float = 0.8


class _Settings(msgspec.Struct):
    audio: _Audio
    espeak: _Espeak
    phoneme_id_map: dict[str, list[int]]
    inference: _Inference = msgspec.field(default_factory=_Inference)
    phoneme_type: Literal["espeak"] = "espeak"
    num_speakers: int = 1


class Voice:
    def __init__(self, voice_directory: Path, speed: float = 1.0) -> None:
        try:
            self._settings = msgspec.json.decode((voice_directory / SETTINGS_FILE).read_bytes(), type=_Settings)
        except msgspec.DecodeError as error:
            raise LeverError(
                f"cannot use {voice_directory / SETTINGS_FILE}: {error}", "Choose another --voice."
            ) from None
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.enable_mem_pattern = False  # no two sentences have one shape
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(
            str(voice_directory / MODEL_FILE), options, ["CPUExecutionProvider"]
        )
        defaults = self._settings.inference
        self._inputs = {
            "scales": np.array([defaults.noise_scale, defaults.length_scale / speed, defaults.noise_w], np.float32)
        }
        if self._settings.num_speakers > 1:
            self._inputs["sid"] = np.zeros(1, np.int64)
        self._lock = threading.Lock()

    def synthesize_wav(self, sentences: Iterable[str], is_cancelled: Callable[[], bool] = lambda: False) -> bytes:
        """Return `sentences` as a 16-bit mono WAV file."""
        settings, file = self._settings, io.BytesIO()
        transcriptions = [phonemize_sentence(sentence, settings.espeak.voice) for sentence in sentences]
        if sum(map(len, transcriptions)) > MAX_SPEAK_PHONEMES:
            raise Refused(
                "text_too_long: The speech for `text` exceeds the duration limit. Speak one sentence at a time."
            )
        with wave.open(file, "wb") as wav:
            wav.setparams((1, 2, settings.audio.sample_rate, 0, "NONE", ""))
            for transcription in transcriptions:
                for batch in textwrap.wrap(transcription, MAX_INFERENCE_PHONEMES):
                    with self._lock:
                        if is_cancelled():
                            raise Refused("The call was cancelled.")
                        wav.writeframes(self._synthesize_samples(batch))
                if transcription.endswith((".", "!", "?")):
                    wav.writeframes(bytes(2 * int(_PAUSE_SECONDS * settings.audio.sample_rate)))
        return file.getvalue()

    def _synthesize_samples(self, transcription: str) -> bytes:
        """The model was trained on `^`, the phonemes and `$`, with `_` between each two."""
        phoneme_ids = self._settings.phoneme_id_map
        symbols = "_".join(["^", *(phoneme for phoneme in transcription if phoneme in phoneme_ids), "$"])
        ids = np.array([[number for symbol in symbols for number in phoneme_ids[symbol]]], np.int64)
        inputs = {"input": ids, "input_lengths": np.array([ids.size], np.int64), **self._inputs}
        audio = self._session.run(None, inputs)[0].ravel()
        return bytes((audio * (_PEAK_AMPLITUDE / max(0.01, float(np.abs(audio).max())))).astype(np.int16).tobytes())
