"""A broker and a service host in two network namespaces connected by a veth pair."""

import json
import os
import signal
import subprocess

import pytest

from tests.integration.service_host.service_host_fixture import load_instance_key, make_hosted_config
from tests.support.instance import SCRIPTS_DIRECTORY, make_probe_config, run_agent
from tests.support.network import REMOTE_ADDRESS, connected_namespaces
from tests.support.waiting import wait_until


@pytest.fixture
def network():
    with connected_namespaces() as created:
        yield created


def test_wrong_keys_and_network_partition(network, make_service_host, make_instance, background, tmp_path):
    local, remote_namespace, ip = network
    tool = make_probe_config(allow=["whoami", "slow"], shared=False)
    del tool["operations"]
    service_host = make_service_host([tool], REMOTE_ADDRESS, ["ip", "netns", "exec", remote_namespace]).serve()
    config, other = make_hosted_config(service_host, "probe"), load_instance_key(tmp_path).fingerprint
    config["tools"].append(make_probe_config("local"))
    config["manager"]["obtain"].append({"tool": "local", "op": "echo"})
    right, service_host.entry["fingerprint"] = service_host.entry["fingerprint"], other
    instance = make_instance(**config)

    def run_in_namespace(program, *args):
        command = ["ip", "netns", "exec", local, SCRIPTS_DIRECTORY / program, *args]
        env = os.environ | {"HOME": str(tmp_path)}
        result = subprocess.run(command, cwd=instance.root, env=env, capture_output=True, text=True, timeout=60)
        return result.stdout + result.stderr

    def call(*args):
        return run_in_namespace("lever-agent", "call", "--dir", tmp_path / "agent", *args)

    def ops():
        return [json.loads(line)["op"] for line in (service_host.root / "probe.calls").read_text().splitlines()]

    run_in_namespace("lever", "up")
    assert f"presented the key {right}" in instance.tool()["error"]
    service_host.entry["fingerprint"] = right
    instance.reload(check=False)
    assert "rejected this broker" in instance.tool()["error"]
    assert not (service_host.root / ".lever-state/logs/probe.log").exists()
    service_host.trust_broker(instance)
    service_host.write()
    service_host.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "paired with" in service_host.log)
    instance.run_lever("connect", "probe")

    run_in_namespace(
        "lever-agent",
        "boot",
        "--dir",
        tmp_path / "agent",
        "--ticket",
        instance.create_ticket("manager"),
        "--harness",
        "none",
    )
    try:
        before = call("probe", "whoami")
        assert "pid" in before
        slow = background(call, "probe", "slow")
        wait_until(lambda: "slow" in ops())
        ip(f"-n {remote_namespace} address flush dev cable")  # packets are dropped silently

        assert "outcome_unknown" in slow.result()
        assert "the service host far" in instance.tool()["error"]
        assert "was lost: no data was received" in (instance.state / "logs/probe.log").read_text()
        assert "still here" in call("local", "echo", '{"text": "still here"}')
        assert "unavailable" in call("probe", "whoami")

        ip(f"-n {remote_namespace} address add {REMOTE_ADDRESS}/30 dev cable")
        wait_until(lambda: (instance.state / "logs/probe.log").read_text().endswith(": connected\n"), 30)
        assert call("probe", "whoami") == before
        assert ops() == ["whoami", "slow", "cancelled", "whoami"]
    finally:
        run_agent(tmp_path, "stop", check=False)
