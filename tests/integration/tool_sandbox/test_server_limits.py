"""Limits on a sandboxed server's memory and processes."""

import pytest

from tests.integration.tool_sandbox.test_sandboxed_tools import make_config, make_probe_server_config
from tests.support.waiting import wait_until

LIMITS = {"memory": "150M", "processes": 40}
FILL_TMPFS = "fallocate -l 100M /tmp/data; fallocate -l 100M /dev/shm/data; sleep 20"
START_PROCESSES = "for i in $(seq 60); do sleep 20 & done; wait"


@pytest.fixture(scope="module")
def instance(make_shared_instance):
    tools = [
        make_probe_server_config("piped", sandbox=LIMITS),
        make_probe_server_config("web", "--port", "{port}", transport="http", sandbox=LIMITS),
    ]
    return make_shared_instance(**make_config(*tools)).up()


@pytest.fixture(scope="module")
def client(instance):
    return instance.enrol("worker")


@pytest.mark.parametrize(
    ("tool", "line", "limit", "key"),
    [
        ("piped", FILL_TMPFS, "memory limit of 150 MiB", "`sandbox.memory`"),
        ("web", START_PROCESSES, "limit of 40 processes", "`sandbox.processes`"),
    ],
    ids=["memory", "processes"],
)
def test_a_server_over_a_limit_is_killed_reported_and_restarted(instance, client, tool, line, limit, key):
    reply = client.call_with_token(tool, "run", {"line": line})

    assert not reply.ok
    for text in (reply.text, instance.run_lever("status").stdout, instance.run_lever("logs", tool).stdout):
        assert limit in text
        assert key in text
    wait_until(lambda: client.call_with_token(tool, "run", {"line": "echo restarted"}).ok)


def test_a_server_can_change_the_mode_of_a_setgid_directory(client):
    reply = client.call_with_token(
        "piped", "run", {"line": "mkdir /tmp/shared; chmod 2750 /tmp/shared; stat -c %a /tmp/shared"}
    )
    assert reply.text == "2750\n"
