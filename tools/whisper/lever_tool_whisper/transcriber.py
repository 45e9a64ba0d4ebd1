"""Transcribes the bytes of an audio file. Importing this module requires the `voice` extra."""

from lever.captool import Call
from lever_tool_whisper import dsp
from lever_tool_whisper.audio import decode_audio
from lever_tool_whisper.model import WhisperModel
from lever_tool_whisper.priority_lock import PriorityLock
from lever_tool_whisper.settings import Settings


class Transcriber:
    """Thread-safe. The model lock is released after each segment, so dictation waits for at most one segment."""

    def __init__(self, settings: Settings) -> None:
        self._model = WhisperModel(settings.model_directory.verify(), settings.language, settings.vocabulary)
        self._max_seconds = settings.max_seconds
        self._model_lock = PriorityLock()

    def transcribe(self, call: Call, data: bytes, *, high_priority: bool) -> str:
        samples = decode_audio(call, data, self._max_seconds)
        texts, processed_samples = [], 0
        for segment in dsp.split_segments(samples):
            power = dsp.compute_mel_power(segment, self._model.bands)
            if dsp.is_possible_speech(power):
                with self._model_lock.acquire(call, high_priority=high_priority):
                    texts.append(self._model.transcribe(power))
            processed_samples += len(segment)
            call.progress(processed_samples / dsp.SAMPLE_RATE_HZ, len(samples) / dsp.SAMPLE_RATE_HZ)
        return " ".join(filter(None, texts))
