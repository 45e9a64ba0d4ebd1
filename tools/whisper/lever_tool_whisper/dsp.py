"""Arithmetic on mono samples: resampling, the model's features, and finding pauses and speech."""

import functools
import math
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Samples = NDArray[np.float32]

SAMPLE_RATE_HZ = 16_000  # the model's input rate
WINDOW_SECONDS = 30  # the model's maximum input length
_FRAME_SAMPLES, _HOP_SAMPLES = 400, 160  # samples
_BLOCK_SECONDS = 8  # resampled at once
_SPLIT_RANGE_SECONDS = (15, 28)  # a long recording is cut at the quietest moment of this stretch
_PAUSE_FRAMES = 30
_SYLLABLE_FRAMES = 10
_SILENT_POWER = 1e-6  # the mean over the mel bands, for noise at about -80 dBFS
_MIN_SPEECH_POWER_RATIO = 1.8  # of the loudest syllable's power over the background's; steady noise stays near 1.3


def resample(samples: Samples, rate: int) -> Samples:
    """Resample to `SAMPLE_RATE_HZ` by truncating the spectrum. Blocks overlap by one second to avoid edge artifacts."""
    if rate == SAMPLE_RATE_HZ:
        return samples
    span, cutoff_hz = _BLOCK_SECONDS + 2, min(rate, SAMPLE_RATE_HZ) / 2
    frequencies_hz = np.arange(int(cutoff_hz * span) + 1) / span
    gain = (
        np.sin(np.clip((cutoff_hz - frequencies_hz) / (0.05 * cutoff_hz), 0, 1) * np.pi / 2) ** 2
        * SAMPLE_RATE_HZ
        / rate
    ).astype(np.float32)
    blocks = [samples[:0]]
    for start in range(0, len(samples), _BLOCK_SECONDS * rate):
        block = np.pad(samples[max(start - rate, 0) : start + (span - 1) * rate], (0 if start else rate, 0))
        spectrum = np.fft.rfft(block, span * rate)[: len(gain)] * gain
        blocks.append(np.fft.irfft(spectrum, span * SAMPLE_RATE_HZ)[SAMPLE_RATE_HZ:-SAMPLE_RATE_HZ].astype(np.float32))
    return np.concatenate(blocks)[: len(samples) * SAMPLE_RATE_HZ // rate]


def split_segments(samples: Samples) -> Iterator[Samples]:
    """Yield the whole recording in segments that fit the model's window and end in pauses."""
    earliest, latest = (seconds * SAMPLE_RATE_HZ for seconds in _SPLIT_RANGE_SECONDS)
    while len(samples) > latest:
        power = _compute_moving_average(
            np.square(samples[earliest:latest]).reshape(-1, _HOP_SAMPLES).mean(axis=1), _PAUSE_FRAMES
        )
        split_index = earliest + (len(power) - 1 - int(power[::-1].argmin()) + _PAUSE_FRAMES // 2) * _HOP_SAMPLES
        yield samples[:split_index]
        samples = samples[split_index:]
    yield samples


def compute_mel_power(samples: Samples, bands: int) -> Samples:
    """The power in each mel band, a row for every 10 ms."""
    if len(samples) < _FRAME_SAMPLES:
        return np.zeros((0, bands), np.float32)
    frames = sliding_window_view(np.pad(samples, _FRAME_SAMPLES // 2, "reflect"), _FRAME_SAMPLES)[::_HOP_SAMPLES][:-1]
    power = np.square(np.abs(np.fft.rfft(frames * np.hanning(_FRAME_SAMPLES + 1)[:-1].astype(np.float32))))
    # Not `@`: BLAS would leave threads spinning on the cores that the model is about to need.
    return np.asarray(np.einsum("tf,bf->tb", power, _build_mel_filters(bands)), np.float32)


def compute_features(power: Samples, window_seconds: int) -> Samples:
    """Return the model input: a batch of one log spectrogram, padded with silence to `window_seconds`."""
    log = np.log10(
        np.maximum(np.pad(power, ((0, window_seconds * SAMPLE_RATE_HZ // _HOP_SAMPLES - len(power)), (0, 0))), 1e-10)
    )
    return np.ascontiguousarray(((np.maximum(log, log.max() - 8) + 4) / 4).T[None], np.float32)


def get_duration_seconds(power: Samples) -> int:
    return math.ceil(len(power) * _HOP_SAMPLES / SAMPLE_RATE_HZ)


def is_possible_speech(power: Samples) -> bool:
    """Return False for silence and for steady noise of any color, from which the model would hallucinate text."""
    power = power[2:-2]  # the edge frames are partly padding
    power = power[power.mean(axis=1) > _SILENT_POWER]
    if len(power) < _SYLLABLE_FRAMES:
        return False
    mean_power = power.mean(axis=0)
    floor = mean_power.max() * 1e-4  # so that nearly empty bands have no effect
    level = _compute_moving_average(((power + floor) / (mean_power + floor)).mean(axis=1), _SYLLABLE_FRAMES)
    return bool(level.max() > _MIN_SPEECH_POWER_RATIO * np.quantile(level, 0.2))


def _compute_moving_average(values: Samples, width: int) -> Samples:
    return np.asarray(sliding_window_view(values, width).mean(axis=1), np.float32)


@functools.cache
def _build_mel_filters(bands: int) -> Samples:
    """Triangles of equal area on Slaney's mel scale, which is linear up to 1 kHz (15 mel) and logarithmic above."""
    step = math.log(6.4) / 27
    mels = np.linspace(0, 15 + math.log(SAMPLE_RATE_HZ / 2 / 1000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
    frequencies_hz = np.fft.rfftfreq(_FRAME_SAMPLES, 1 / SAMPLE_RATE_HZ)
    corners = sliding_window_view(edges, 3)
    return np.array(
        [np.interp(frequencies_hz, triangle, [0, 2 / (triangle[2] - triangle[0]), 0]) for triangle in corners],
        np.float32,
    )
