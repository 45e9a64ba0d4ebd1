"""The fields of each command's `--json` output, and the audit records of a fixed scenario."""

import json
import re

import pytest

from tests.golden.snapshots import assert_matches_snapshot, flatten_json_fields
from tests.support.checks import make_grant, make_worker
from tests.support.instance import make_probe_config

COMMANDS = [
    "audit",
    "call probe whoami",
    "check",
    "connect probe",
    "doctor",
    "evidence",
    "evidence golden",
    "explain manager probe echo",
    "explain helper probe crash",
    "logs -n 1",
    "pending",
    "plugin list",
    "route --agent manager echo",
    "secret list",
    "status",
    "test probe",
    "tools",
    "tools probe",
]
STABLE_AUDIT_FIELDS = ("agent", "action", "tool", "op", "by", "outcome", "reason", "conversation")


@pytest.fixture(scope="module")
def scenario(make_shared_instance):
    """A running instance after one allowed, one refused and one delegated call, and the audit records of those."""
    manager_grants = {
        "obtain": [make_grant(["echo", "refuse"], record=True)],
        "delegate": [make_grant("echo", to=["helper"])],
    }
    instance = make_shared_instance(
        tools=[make_probe_config()], manager=manager_grants, workers=[make_worker("helper")]
    ).up()
    instance.run_lever("secret", "set", "unused", input="made-up-value-0123456789")
    manager, helper = instance.enrol("manager"), instance.enrol("helper")
    manager.call_with_token("probe", "echo", {"text": "hi"}, headers={"Lever-Conversation": "golden"})
    manager.call_with_token("probe", "refuse")
    manager.call("probe", "crash")
    manager.delegate("probe", "echo", "helper")
    helper.call_with_token("probe", "echo", {"text": "hi"})
    instance.run_lever("disable", "probe", "big")
    instance.run_lever("revoke", "helper")
    return instance, instance.read_audit_records()


@pytest.mark.parametrize("command", COMMANDS)
def test_json_fields_match_snapshot(scenario, command):
    output = scenario[0].run_lever(*command.split(), "--json", check=False).stdout
    fields = flatten_json_fields([json.loads(line) for line in output.splitlines()])
    file_name = "-".join(word.lstrip("-") for word in command.split())
    assert_matches_snapshot(f"json-{file_name}.txt", "".join(f"{field[2:]}\n" for field in sorted(fields)))


def test_audit_records_match_snapshot(scenario):
    lines = [" ".join(record[field] or "-" for field in STABLE_AUDIT_FIELDS) for record in scenario[1]]
    lines = [re.sub(r"cli:\S+", "cli:USER", line) for line in lines]
    assert_matches_snapshot("audit-records.txt", "".join(f"{line}\n" for line in lines))
