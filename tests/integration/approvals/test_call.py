"""`lever call`."""

import json
import os
import subprocess

import pytest

from tests.integration.approvals.helpers import call_admin
from tests.support.checks import assert_tool_not_called, get_last_audit_record, make_grant
from tests.support.fakes import SERVER_COMMAND, get_server_identity
from tests.support.instance import SCRIPTS_DIRECTORY, make_probe_config
from tests.support.waiting import is_process_alive, wait_until


@pytest.fixture(scope="module")
def instance(make_shared_instance):
    fakes = [
        {"name": name, "command": [*SERVER_COMMAND, journal], "gate": "coarse", "sandbox": False}
        for name, journal in (("fake", "fake.journal"), ("apart", "{agent}.journal"))
    ]
    own = make_probe_config(operations=["echo", "read", "refuse"], allowed_values={"table": ["orders"]})
    return make_shared_instance(tools=[own, *fakes], manager={"obtain": [make_grant("*", "fake")]}).up()


def test_a_read_only_op_runs_and_is_audited(instance):
    assert instance.run_lever("call", "probe", "echo", '{"text": "a\\u001b"}').stdout == "a\\x1b\n"
    assert (get_last_audit_record(instance)["agent"], instance.get_calls()[-1]["agent"]) == ("_owner", "_owner")


def test_the_gate_still_refuses(instance):
    with assert_tool_not_called(instance):
        result = instance.run_lever("call", "probe", "read", '{"table": "users"}', "--json", check=False)
        assert (result.returncode, json.loads(result.stdout)["isError"]) == (1, True)
        assert get_last_audit_record(instance)["reason"] == "argument_not_allowed"
        assert "no enabled op" in call_admin(instance, "call", tool="probe", op="whoami", confirmed=True)["text"]
        assert "not a JSON object" in instance.run_lever("call", "probe", "echo", "[]", check=False).stderr


def test_any_other_op_needs_a_confirmation(instance):
    def run_in_terminal(typed_text):
        master_fd, slave_fd = os.openpty()
        with open(master_fd, "wb", 0) as keys, open(slave_fd, "rb") as terminal:
            keys.write(typed_text)
            command = [SCRIPTS_DIRECTORY / "lever", "call", "probe", "refuse"]
            return subprocess.run(command, cwd=instance.root, stdin=terminal, capture_output=True, timeout=30)

    with assert_tool_not_called(instance):
        assert call_admin(instance, "call", tool="probe", op="refuse")["needs_confirmation"]
        assert "--yes" in instance.run_lever("call", "probe", "refuse", input="y\n", check=False).stderr
        assert b"nothing was called" in run_in_terminal(b"n\n").stderr
    result = run_in_terminal(b"y\n")
    assert (result.returncode, b"the probe says no" in result.stdout) == (1, True)


@pytest.mark.parametrize("tool", ["fake", "apart"])
def test_the_call_has_a_process_of_its_own(instance, tool):
    spare = instance.tool(tool)["pid"]
    own = json.loads(instance.run_lever("call", tool, "whoami", "--yes").stdout)["pid"]
    assert own != spare == instance.tool(tool)["pid"]
    wait_until(lambda: not is_process_alive(own))
    if tool == "fake":
        assert get_server_identity(instance.enrol("manager"), tool)["pid"] == spare
