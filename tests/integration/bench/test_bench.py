import json
import os
import re
import shutil
import subprocess
import sys
import venv

import pytest

from bench.peers import PEERS
from bench.rows import ROWS
from bench.servers.responses import build_response
from tests.support.client import build_mcp_request
from tests.support.programs import require_program


def test_the_benchmark_prints_a_ratio_for_every_row(pytestconfig):
    require_program("nginx")
    command = [sys.executable, "-m", "bench", "--rounds", "1", "--seconds", "0"]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for row in ROWS:
        assert re.search(
            rf"^{row.name} .* \d+\.\d{{3}} +{row.required:.2f} +{row.goal:.2f}", result.stdout, re.MULTILINE
        )
    assert re.search(r"Idle broker +\d+ MB", result.stdout)


def test_peers_that_cannot_be_installed_or_started_are_named_and_levers_row_remains(pytestconfig, tmp_path):
    empty, absent = PEERS
    venv.create(tmp_path / empty.name, symlinks=True)
    shutil.copy(empty.requirements_path, tmp_path / empty.name / "pins.txt")
    command = [sys.executable, "-m", "bench", "stdio", "--rounds", "1", "--seconds", "0", "--peers", tmp_path]
    offline = {"PATH": os.environ["PATH"], "PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": os.devnull}
    result = subprocess.run(command, cwd=pytestconfig.rootpath, env=offline, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert f"{absent.name} is left out: it could not be installed" in result.stdout
    assert re.search(rf"{empty.name} is left out: .*did not start: ModuleNotFoundError", result.stdout)
    assert re.search(r"^stdio .* \d", result.stdout, re.MULTILINE)


@pytest.mark.parametrize(
    ("message", "code"),
    [
        (b"{", -32700),
        (b"[]", -32600),
        (b'{"id":1,"method":"server/discover"}', -32601),
        (b'{"id":1,"method":"tools/call","params":{"name":"echo"}}', -32602),
    ],
)
def test_the_echo_server_refuses_what_it_cannot_respond_to(message, code):
    assert json.loads(build_response(message))["error"]["code"] == code


def test_echo_server_returns_the_argument_with_the_request_id():
    request, _ = build_mcp_request("tools/call", {"name": "echo", "arguments": {"text": 'é"\n'}}, id="seven")
    reply = json.loads(build_response(json.dumps(request).encode()))
    assert (reply["id"], reply["result"]["content"]) == ("seven", [{"type": "text", "text": 'é"\n'}])
