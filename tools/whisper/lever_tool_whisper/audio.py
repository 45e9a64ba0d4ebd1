"""Decodes a file's untrusted bytes to samples for the model.

Plain WAV is read here. Anything else goes to ffmpeg, in a sandbox, and only in the formats that are listed.
"""

import re
import shutil
import struct
import sys
from pathlib import Path

import numpy as np

from lever.captool import MIB, Call, LeverError, Refused, escape_control_characters
from lever.captool.confined import INPUT, Bounds, check_bubblewrap, run_confined
from lever_tool_whisper import limits
from lever_tool_whisper.dsp import SAMPLE_RATE_HZ, Samples, resample

_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
# with the bytes of a sample
_SUPPORTED_SAMPLE_FORMATS = {(_PCM, 1), (_PCM, 2), (_PCM, 3), (_PCM, 4), (_FLOAT, 4), (_FLOAT, 8)}
# How a WAV, FLAC, Ogg, WebM, MP4, tagged, and bare MP3 or AAC file starts.
_FILE_SIGNATURE = re.compile(rb"(RIFF|RF64)....WAVE|fLaC|OggS|\x1a\x45\xdf\xa3|....ftyp|ID3|\xff[\xe0-\xff]", re.DOTALL)
_FORMATS = "wav,flac,ogg,matroska,mov,mp3,aac"  # none of them opens a second file
_CODECS = "mp3,mp3float,aac,alac,flac,opus,libopus,vorbis,pcm_s16le,pcm_s24le,pcm_f32le,pcm_mulaw,pcm_alaw"
_FFMPEG_ARGUMENTS = f"""
    -nostdin -loglevel quiet -threads 1 -filter_threads 1 -protocol_whitelist file -format_whitelist {_FORMATS}
    -codec_whitelist {_CODECS},adpcm_ms,adpcm_ima_wav -i {INPUT} -map 0:a:0 -ac 1 -ar {SAMPLE_RATE_HZ} -f s16le pipe:1
"""
_NOT_AUDIO_MESSAGE = "not_audio: The data is not audio, or is corrupt. Use WAV, MP3, M4A, Ogg, Opus, FLAC or WebM."


def decode_audio(call: Call, data: bytes, max_seconds: int) -> Samples:
    if not _FILE_SIGNATURE.match(data):
        raise Refused(_NOT_AUDIO_MESSAGE)
    samples = read_wav(data, max_seconds) if data.startswith(b"RIFF") else None
    return _run_ffmpeg(call, data, max_seconds) if samples is None else samples


def read_wav(data: bytes, max_seconds: int) -> Samples | None:
    """Decode a WAV file, or return None if its samples are compressed."""
    format_chunk, body = _find_wav_chunks(memoryview(data))
    format_tag, channels, rate, _, frame_bytes = struct.unpack_from("<HHIIH", format_chunk)
    if format_tag == _EXTENSIBLE:
        format_tag = int.from_bytes(format_chunk[24:26], "little")
    if format_tag not in (_PCM, _FLOAT):
        return None
    if channels not in limits.WAV_CHANNEL_COUNTS or rate not in limits.WAV_SAMPLE_RATES_HZ:
        raise Refused(_NOT_AUDIO_MESSAGE)
    width, remainder = divmod(frame_bytes, channels)
    if remainder or (format_tag, width) not in _SUPPORTED_SAMPLE_FORMATS:
        raise Refused(_NOT_AUDIO_MESSAGE)
    frames = len(body) // frame_bytes
    if frames > max_seconds * rate:
        raise _build_too_long_refusal(max_seconds)
    mono, step = np.empty(frames, np.float32), MIB // frame_bytes
    for start in range(0, frames, step):
        block = body[start * frame_bytes : min(start + step, frames) * frame_bytes]
        mono[start : start + step] = _decode_samples(block, format_tag, width).reshape(-1, channels).mean(axis=1)
    return resample(mono, rate)


def _find_wav_chunks(data: memoryview) -> tuple[memoryview, memoryview]:
    format_chunk, offset = data[:0], 12
    for _ in range(limits.MAX_WAV_CHUNKS):
        if offset + 8 > len(data):
            break
        name, size = struct.unpack_from("<4sI", data, offset)
        offset += 8
        if name == b"fmt ":
            format_chunk = data[offset : offset + size]
        elif name == b"data" and len(format_chunk) >= 16:
            # A recorder that writes to a pipe cannot know the size, and writes zero or an excessive value.
            return format_chunk, data[offset : offset + (size or len(data))]
        offset += size + size % 2
    raise Refused(_NOT_AUDIO_MESSAGE)


def _decode_samples(block: memoryview, format_tag: int, width: int) -> Samples:
    if format_tag == _FLOAT:
        with np.errstate(invalid="ignore"):
            return np.asarray(np.clip(np.nan_to_num(np.frombuffer(block, f"<f{width}")), -1, 1), np.float32)
    raw = np.frombuffer(block, np.uint8).reshape(-1, width)
    wide = np.zeros((len(raw), 4), np.uint8)
    wide[:, 4 - width :] = raw ^ 0x80 if width == 1 else raw  # only 8-bit samples are unsigned
    return wide.view("<i4").astype(np.float32) / np.float32(2**31)


def _run_ffmpeg(call: Call, data: bytes, max_seconds: int) -> Samples:
    timeout_seconds = limits.DECODE_BASE_TIMEOUT_SECONDS + limits.DECODE_TIMEOUT_PER_AUDIO_SECOND * max_seconds
    bounds = Bounds(timeout_seconds, limits.MAX_DECODE_MEMORY_BYTES, output_bytes=max_seconds * SAMPLE_RATE_HZ * 2)
    if (program := shutil.which("ffmpeg")) is None:
        raise Refused("no_decoder: This format needs ffmpeg on the host. Send WAV, or ask the owner to install it.")
    try:
        output = run_confined(call, Path(program).absolute(), _FFMPEG_ARGUMENTS.split(), data, bounds)
        if not output:
            check_bubblewrap()  # the sandbox, not the file, may have caused the error
            raise Refused(_NOT_AUDIO_MESSAGE)
    except TimeoutError:
        raise Refused(f"decode_timeout: The file was not decoded in {timeout_seconds:g} s. Send WAV.") from None
    except LeverError as error:
        print(
            f"cannot decode compressed audio: {escape_control_characters(error.message)}. "
            f"{escape_control_characters(error.hint)}",
            file=sys.stderr,
        )
        raise Refused("no_sandbox: This format needs bubblewrap on the host. Send WAV, or tell the owner.") from None
    if len(output) > bounds.output_bytes:
        raise _build_too_long_refusal(max_seconds)
    return np.frombuffer(output, "<i2", len(output) // 2).astype(np.float32) / np.float32(2**15)


def _build_too_long_refusal(max_seconds: int) -> Refused:
    return Refused(f"audio_too_long: The recording is longer than {max_seconds} s. Send it in parts.")
