import os
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

from lever.captool import Call, LeverError
from lever.captool.models import ModelFolder
from lever.captool.testing import Client
from lever_tool_whisper import dsp, make_tool
from lever_tool_whisper.audio import decode_audio
from lever_tool_whisper.priority_lock import PriorityLock
from tests.support.programs import report_missing_program, require_program
from tests.support.speech import SENTENCES, compute_word_error_rate, encode_wav, synthesize_speech
from tests.support.waiting import wait_until

MODELS = Path(__file__).parents[3] / ".cache/voice"
TONE = np.sin(np.arange(32_000) * 2 * np.pi * 440 / 16_000) / 2


def make_call():
    return Call("ann", Path(), lambda *_: None, threading.Event())


@pytest.fixture(scope="module")
def models():
    if not all((MODELS / name).exists() for name in ("whisper-base", "piper-en_US-ljspeech-medium")):
        report_missing_program("the speech models are missing: run `make voice-models`")
    return MODELS


@pytest.fixture(scope="module")
def agent(models, tmp_path_factory):
    workspace = tmp_path_factory.mktemp("tree")
    with Client(
        make_tool(["--models", str(models), "--tree", str(workspace), "--max-seconds", "9"]), folder=workspace
    ) as client:
        yield client


def test_granted_agent_transcribes_tts_output(models, make_instance):
    require_program("espeak-ng")
    tool = {"name": "whisper", "command": ["lever-tool-whisper", "--tree", "workspace", "--models", str(models)]}
    grants = [{"tool": "whisper", "op": "transcribe"}]
    instance = make_instance(tools=[tool], workers=[{"name": "ann", "dir": "workers/ann", "obtain": grants}])
    assert "models are ready" in instance.run_lever("voice", "fetch").stdout
    area = instance.root / "workspace/workers/ann/.lever-files/whisper"
    area.mkdir(parents=True)
    speech = np.concatenate([decode_audio(make_call(), clip, 30) for clip in synthesize_speech(models, SENTENCES)])
    (area / "a.wav").write_bytes(encode_wav(np.pad(speech, (3 * dsp.SAMPLE_RATE_HZ, 0))))  # longer than one window

    transcripts = instance.up().enrol("ann").call_with_token("whisper", "transcribe", {"file": "a.wav"}).text

    assert compute_word_error_rate(SENTENCES, [transcripts]) <= 0.05, transcripts
    assert "village" not in instance.run_lever("logs", "whisper").stdout


@pytest.mark.parametrize(
    ("make", "refusal"),
    [
        (lambda path: path.symlink_to("other"), "file_is_link"),
        (os.mkfifo, "file_not_regular"),
        (lambda path: path.write_bytes(encode_wav(np.tile(TONE, 5))), "audio_too_long"),
        (lambda path: path.write_text("#EXTM3U\nother\n"), "not_audio"),
    ],
)
def test_a_bad_file_gets_a_named_refusal(agent, make, refusal):
    make(agent.leave("whisper", "other", encode_wav(TONE)).with_name(refusal))
    assert agent.call("transcribe", {"file": refusal}).error.startswith(f"{refusal}:")


@pytest.mark.parametrize("samples", [TONE[:0], TONE * 0, TONE, np.random.default_rng(0).normal(0, 0.1, 80_000)])
def test_silence_and_steady_noise_give_no_text(agent, samples):
    agent.leave("whisper", "quiet.wav", encode_wav(samples))
    assert agent.call("transcribe", {"file": "quiet.wav"}).text == ""


@pytest.mark.parametrize(
    "options",
    [
        *(f"a.{ending}" for ending in ("mp3", "m4a", "opus", "flac", "webm")),
        *("-ar 8000 -c pcm_u8 a.wav", "-ar 44100 -ac 2 -c pcm_s24le a.wav", "-ar 48000 -c pcm_f32le a.wav"),
    ],
)
def test_the_usual_formats_are_decoded(tmp_path, options):
    require_program("bwrap")
    subprocess.run(
        [require_program("ffmpeg"), "-v", "error", "-i", "-", *options.split()], input=encode_wav(TONE), cwd=tmp_path
    )
    samples = decode_audio(make_call(), next(tmp_path.glob("a.*")).read_bytes(), 9)
    assert len(samples) == pytest.approx(len(TONE), rel=0.05)
    assert np.abs(np.fft.rfft(samples[8000:24_000])).argmax() == 440


def test_dictation_has_priority_over_a_queued_file():
    lock, order = PriorityLock(), []

    def take(first):
        with lock.acquire(make_call(), high_priority=first):
            order.append(first)

    threads = [threading.Thread(target=take, args=[first]) for first in (False, True)]
    with lock.acquire(make_call()):
        for count, thread in enumerate(threads, 1):
            thread.start()
            wait_until(lambda count=count: len(lock.waiting) == count)
    for thread in threads:
        thread.join()
    assert order == [True, False]


def test_missing_or_modified_model_error_has_a_fetch_hint(tmp_path):
    with pytest.raises(LeverError, match="lever voice fetch"):
        make_tool(["--models", str(tmp_path)])
    (ModelFolder(tmp_path, "whisper-base").install({"model.bin": b"a"}) / "model.bin").write_bytes(b"b")
    with pytest.raises(LeverError, match="model.bin does not match"):
        make_tool(["--models", str(tmp_path)])
