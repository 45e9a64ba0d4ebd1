"""serve, up, down, status and reload, with real brokers."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from lever.cli import background
from tests.support.instance import make_probe_config
from tests.support.waiting import is_process_alive

_LOCK_HOLDER_SCRIPT = """
import fcntl, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
fcntl.lockf(lock := open(sys.argv[1], "w"), fcntl.LOCK_EX)
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def make_instance_in_cwd(make_instance, lever, monkeypatch):
    """Make an instance, and change to its directory."""

    def make(**config):
        instance = make_instance(**config)
        monkeypatch.chdir(instance.root)
        return instance

    return make


BROKEN_TOOL = {"name": "broken", "command": ["sh", "-c", "echo boom >&2; exit 3"], "transport": "captool"}


@pytest.fixture(scope="module")
def shared_instance(make_shared_instance):
    """Start a broker with one working and one failing tool."""
    instance = make_shared_instance(tools=[make_probe_config(), BROKEN_TOOL])
    instance.up_output = instance.run_lever("up").stdout  # returns only if the broker holds none of its pipes
    return instance


@pytest.fixture
def running_instance(shared_instance, lever, monkeypatch):
    monkeypatch.chdir(shared_instance.root)
    return shared_instance


def test_up_prints_the_state_of_each_tool(running_instance):
    assert "connected" in running_instance.up_output
    assert "boom" in running_instance.up_output


def test_background_broker_has_its_own_session(running_instance, lever):
    assert os.getsid(json.loads(lever("status", "--json").out)["pid"]) != os.getsid(0)


def test_up_is_idempotent(running_instance, lever):
    pid = running_instance.pid
    assert json.loads(lever("up", "--json").out)["pid"] == pid


def test_serve_fails_while_a_broker_is_running(running_instance, lever):
    assert "already running" in lever("serve", status=1).err


def test_doctor_points_to_the_log_of_a_failed_tool(running_instance, lever):
    assert "lever logs broken" in lever("doctor", status=1).out
    assert "boom" in lever("logs", "broken").out


def test_reload_removes_a_failed_tool(make_instance_in_cwd, lever):
    instance = make_instance_in_cwd(tools=[make_probe_config(), BROKEN_TOOL]).up()
    instance.config["broker"]["tools"].remove(BROKEN_TOOL)
    instance.write()
    assert "broken" in lever("reload").out
    assert "nothing changed" in lever("reload").out
    lever("doctor")


def test_down_stops_broker_and_tools_despite_invalid_config(make_instance_in_cwd, lever):
    instance = make_instance_in_cwd(tools=[make_probe_config()]).up()
    pids = [instance.pid, instance.tool()["pid"]]
    (instance.root / "lever.yaml").write_text("nonsense: [")
    assert "lever.yaml" in lever("reload", status=1).err
    assert "stopped" in lever("down").out
    assert not any(map(is_process_alive, pids))


def test_commands_report_a_stopped_broker(lever):
    lever("init")
    assert "lever up" in lever("status", status=1).err
    assert "lever up" in lever("reload", status=1).err
    assert json.loads(lever("status", "--json", status=1).out)["running"] is False
    assert "not running" in lever("down").out


def test_up_names_a_port_that_is_taken(make_instance_in_cwd, lever):
    instance = make_instance_in_cwd()
    with socket.create_server(("127.0.0.1", instance.port)):
        assert str(instance.port) in lever("up", status=1).err
    lever("status", status=1)


def test_two_ups_at_once_give_one_broker(make_instance, spawn):
    instance = make_instance()
    up_processes = [spawn("up", "--json", "--config", instance.root) for _ in range(2)]
    assert len({json.loads(up.communicate()[0])["pid"] for up in up_processes}) == 1
    assert [up.returncode for up in up_processes] == [0, 0]


def test_broker_exits_if_up_exits_before_it_listens(make_instance, spawn):
    instance = make_instance()
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    serve = spawn("serve", "--config", instance.root, "--report-to", write_fd, pass_fds=[write_fd])
    os.close(write_fd)
    assert (serve.wait(), serve.stderr.read()) == (1, "")


def test_serve_stops_cleanly_on_sigterm(make_instance, spawn):
    instance = make_instance()
    serve = spawn("serve", "--config", instance.root)
    assert instance.url in serve.stdout.readline()
    serve.terminate()
    assert serve.wait() == 0


def test_down_signals_only_the_holder_of_the_lock(lever, tmp_path, monkeypatch):
    lever("init")
    lock = tmp_path / ".lever-state/broker.lock"
    lock.parent.mkdir()
    monkeypatch.setattr(background, "BROKER_STOP_TIMEOUT_SECONDS", 0.3)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen(["cat"], **pipes) as unrelated_process,
        subprocess.Popen([sys.executable, "-c", _LOCK_HOLDER_SCRIPT, lock], **pipes) as holder,
    ):
        holder.stdout.readline()
        lock.write_text(str(unrelated_process.pid))
        assert "does not answer" in lever("doctor", status=1).out
        assert "stopped" in lever("down").out
        assert holder.wait() == -signal.SIGKILL
        assert "not running" in lever("down").out
        assert unrelated_process.poll() is None
