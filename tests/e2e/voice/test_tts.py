"""lever-tool-tts with a real voice, by itself and through the console."""

import base64
import io
import json
import sys
import wave

import numpy as np
import pytest

from lever.captool import LeverError
from lever.captool.testing import OWNER_CALLER_NAME, Client
from lever.common.limits.console import MAX_DICTATION_BYTES
from lever_tool_tts import make_tool
from lever_tool_tts.voice_files import DEFAULT_VOICE
from tests.support.browser import create_console_link
from tests.support.console_client import ConsoleClient
from tests.support.instance import run_program
from tests.support.programs import report_missing_program, require_program

TEXT = "The zebra ordered marmalade."


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    from lever_tool_tts.voice_files import fetch_voice

    require_program("espeak-ng")
    directory = tmp_path_factory.mktemp("models")
    try:
        fetch_voice(directory, DEFAULT_VOICE)
    except LeverError as error:
        report_missing_program(error.message)
    return directory


@pytest.fixture(scope="module")
def instance(make_shared_instance, models):
    tools = [
        {"name": "unfetched", "command": ["lever-tool-tts", "--models", "empty"]},
        {"name": "reader", "command": ["lever-tool-tts", "--models", str(models)], "gate": "coarse"},
    ]
    created = make_shared_instance(tools=tools, manager={"obtain": [{"tool": "reader", "op": "*", "record": True}]})
    created.run_lever("up", check=False)
    return created


@pytest.fixture(scope="module")
def owner(instance):
    return ConsoleClient(create_console_link(instance))


def get_duration_seconds(data):
    with wave.open(io.BytesIO(data)) as wav:
        samples = np.frombuffer(wav.readframes(wav.getnframes()), np.int16)
        assert (wav.getnchannels(), wav.getsampwidth()) == (1, 2)
        assert samples.std() > 1000
        return len(samples) / wav.getframerate()


def test_the_owner_gets_audio_and_nothing_keeps_the_text(instance, owner):
    assert owner.send_request("sentences", {"text": f"# News\n**{TEXT}**"}).json == {"sentences": ["News.", TEXT]}
    spoken = owner.send_request("speak", {"text": TEXT}).json
    assert spoken["mime"] == "audio/wav"
    assert 1 < get_duration_seconds(base64.b64decode(spoken["audio"])) < 4

    result = {
        (entry["op"], entry["outcome"])
        for entry in instance.read_audit_records()
        if entry["agent"] == OWNER_CALLER_NAME
    }
    assert result >= {("sentences", "ok"), ("speak", "ok")}
    for path in filter(lambda path: path.is_file(), instance.root.rglob("*")):
        assert b"marmalade" not in path.read_bytes(), path
        assert spoken["audio"][2000:2100].encode() not in path.read_bytes(), path


def test_an_agent_gets_only_voices_and_a_viewer_nothing(instance):
    manager, viewer = instance.enrol("manager"), ConsoleClient(create_console_link(instance, viewer=True))
    assert manager.ops("reader") == ["voices"]
    assert json.loads(manager.call_with_token("reader", "voices").text) == {
        "current": DEFAULT_VOICE,
        "installed": [DEFAULT_VOICE],
    }
    assert [manager.request_tokens("reader", op).reason for op in ("speak", "sentences")] == ["no_grant"] * 2
    assert {
        viewer.send_request(admin_method).status for admin_method in ("voice", "dictate", "sentences", "speak")
    } == {403}


def test_bad_requests_name_their_cause(owner):
    assert "raise --max-chars" in owner.send_request("sentences", {"text": "a" * 20_001}).json["cause"]
    assert "one at a time" in owner.send_request("speak", {"text": "a" * 2001}).json["cause"]
    assert "exceeds the duration limit" in owner.send_request("speak", {"text": "777777 " * 200}).json["cause"]
    assert "shorter parts" in owner.send_request("dictate", {"audio": "A" * (MAX_DICTATION_BYTES + 4)}).json["fix"]
    assert (
        owner.send_request("dictate", {"audio": "A" * MAX_DICTATION_BYTES}).json["cause"]
        == "no tool runs lever-tool-whisper"
    )


def test_missing_voice_is_not_downloaded_and_status_has_a_fetch_hint(instance, owner):
    assert "lever voice fetch" in instance.tool("unfetched")["error"]
    assert not (instance.root / "empty").exists()
    before = owner.send_request("voice").json
    assert (before["speech"], before["dictation"], list(before["why"])) == (True, False, ["dictation"])

    owner.send_request("disconnect", {"tool": "reader"})

    after = owner.send_request("voice").json
    assert not after["speech"]
    assert "lever voice fetch" in after["why"]["speech"]
    assert owner.send_request("connect", {"tool": "reader"}).status == 200


def test_speed_shortens_the_audio(models, owner):
    defaults = base64.b64decode(owner.send_request("speak", {"text": TEXT * 2}).json["audio"])
    with Client(make_tool(models, speed=2), agent=OWNER_CALLER_NAME) as fast:
        assert get_duration_seconds(fast.call("speak", {"text": TEXT * 2}).audio.data) < 0.85 * get_duration_seconds(
            defaults
        )


def test_missing_program_or_extra_error_has_an_install_hint(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "apt install espeak-ng" in run_program("lever-tool-tts", cwd=tmp_path, home=tmp_path, check=False).stderr
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(LeverError, match="`voice` extra is not installed"):
        make_tool(tmp_path)


@pytest.mark.parametrize("flags", [("--speed", "nan"), ("--max-chars", "0"), ("--voice", "../x", "--fetch")])
def test_a_bad_flag_is_named(tmp_path, flags):
    result = run_program("lever-tool-tts", *flags, cwd=tmp_path, home=tmp_path, check=False)
    assert result.returncode
    assert flags[0] in result.stderr.splitlines()[-1]
