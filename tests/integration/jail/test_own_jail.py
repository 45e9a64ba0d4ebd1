"""The network namespace recipe of docs/own-jail.md."""

import subprocess

from tests.support.instance import SCRIPTS_DIRECTORY, make_probe_config, run_agent
from tests.support.network import LOCAL_ADDRESS, connected_namespaces


def test_an_agent_in_another_network_calls_over_the_tcp_listener(make_instance, tmp_path):
    grants = {"obtain": [{"tool": "probe", "op": "echo"}]}
    instance = make_instance(
        tools=[make_probe_config()], manager=grants, broker={"listen": LOCAL_ADDRESS, "address": LOCAL_ADDRESS}
    )

    def run_in_namespace(network, program, *args):
        command = ["ip", "netns", "exec", network, SCRIPTS_DIRECTORY / program, *args]
        env = {"HOME": str(tmp_path), "PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LEVER_AGENT_DIR": f"{tmp_path}/agent"}
        return subprocess.run(command, cwd=instance.root, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout

    with connected_namespaces() as (host, jail, _):
        run_in_namespace(host, "lever", "up")
        try:
            run_in_namespace(
                jail, "lever-agent", "boot", "--ticket", instance.create_ticket("manager"), "--harness", "none"
            )
            assert run_in_namespace(jail, "lever-agent", "call", "probe", "echo", '{"text": "hello"}') == "hello\n"
        finally:
            run_agent(tmp_path, "stop")
    assert [call["agent"] for call in instance.get_calls()] == ["manager"]
