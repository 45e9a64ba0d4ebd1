"""The admin socket enforces the caller's role, and the audit log names the caller."""

import http.client
import json
import os
import pwd
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from lever.common.files import shorten_socket_path
from lever.protocol.admin.method import CONSOLE_ROLE_HEADER
from lever.store.state_paths import StatePaths
from tests.support.checks import make_grant
from tests.support.instance import make_probe_config
from tests.support.waiting import wait_until

CLI_IDENTITY = f"cli:{pwd.getpwuid(os.getuid()).pw_name}"
SECRET_VALUE = "made-up-value-0123456789"


@pytest.fixture(scope="module")
def instance(make_shared_instance):
    return make_shared_instance(tools=[make_probe_config()], manager={"obtain": [make_grant("echo", ask=True)]}).up()


def send_as_console(instance, role, route, **body):
    connection = http.client.HTTPConnection("lever")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        with shorten_socket_path(StatePaths(instance.state).admin_socket) as address:
            connection.sock.connect(address)
        connection.request("POST", f"/{route}", json.dumps(body), {CONSOLE_ROLE_HEADER: role})
        response = connection.getresponse()
        return response.status, json.load(response)


def get_last_record(instance, action):
    return instance.read_audit_records("--action", action)[-1]


@pytest.mark.parametrize("role", ["viewer", "cli", ""])
def test_role_other_than_owner_cannot_change_anything(instance, role):
    status, response = send_as_console(instance, role, "autostart", tool="probe", on=False)
    assert (status, response["code"]) == (403, "forbidden")
    assert instance.read_audit_records("--action", "autostart") == []


def test_error_has_a_code(instance):
    status, response = send_as_console(instance, "viewer", "tools", tool="missing")
    assert (status, response["code"]) == (400, "not_found")


def test_record_names_the_cli_user(instance):
    instance.run_lever("disable", "probe", "big")
    assert get_last_record(instance, "disable")["by"] == CLI_IDENTITY


def test_record_names_the_console_owner(instance):
    assert send_as_console(instance, "owner", "enable", tool="probe", ops=["big"])[0] == 200
    assert get_last_record(instance, "enable")["by"] == "console:owner"


@pytest.mark.parametrize("decision", ["allow", "deny"])
def test_decision_record_names_the_caller_and_the_call(instance, decision):
    manager = instance.enrol("manager")
    with ThreadPoolExecutor() as executor:
        reply = executor.submit(manager.call_with_token, "probe", "echo", {"text": "hi"})
        [call] = wait_until(lambda: send_as_console(instance, "viewer", "pending")[1]["pending"])
        send_as_console(instance, "owner", decision, id=call["id"])
        assert reply.result().reason == {"allow": None, "deny": "denied"}[decision]
    record = get_last_record(instance, decision)
    assert (record["by"], record["op"], record["detail"]) == ("console:owner", "echo", f"id {call['id']} of manager")


@pytest.mark.parametrize("is_running", [True, False])
def test_secret_changes_are_audited_without_the_value(instance, make_instance, is_running):
    target = instance if is_running else make_instance()
    target.run_lever("secret", "set", "api-key", input=SECRET_VALUE)
    target.run_lever("secret", "remove", "api-key", "--yes")
    records = target.read_audit_records()
    assert [(record["action"], record["by"], record["detail"]) for record in records[-2:]] == [
        ("secret-set", CLI_IDENTITY, "api-key"),
        ("secret-remove", CLI_IDENTITY, "api-key"),
    ]
    assert SECRET_VALUE not in json.dumps(records)
