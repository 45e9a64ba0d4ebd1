"""Setting a service host up, and changing it while it runs."""

import json
import os
import signal

import pytest
import yaml

from lever.common.errors import ConfigError
from lever.config.service_host import read_host_config
from lever.daemon.service_host.config_writer import add_broker
from tests.integration.mcp.peers import make_server_config, read_journal
from tests.integration.service_host.service_host_fixture import extract_fingerprint, make_hosted_config
from tests.support.instance import make_probe_config
from tests.support.waiting import is_process_alive, wait_until

FIRST_FINGERPRINT, SECOND_FINGERPRINT = (f"sha256:{digit * 64}" for digit in "12")


def make_remote_probe_config(allow, **keys):
    return {key: value for key, value in make_probe_config(allow=allow, **keys).items() if key != "operations"}


def get_tool_identity(agent):
    reply = agent.call_with_token("probe", "whoami")
    return reply.ok and json.loads(reply.text)


def test_from_init_to_a_call_by_following_what_is_printed(make_service_host, make_instance):
    service_host = make_service_host()
    printed = service_host.run_lever("service-host", "init", "--listen", service_host.config["listen"]).stdout
    pasted = yaml.safe_load(printed[printed.index("broker:\n") : printed.index("Next:")])
    with (service_host.root / "service-host.yaml").open("a") as file:
        tool = {"name": "mail", "command": make_server_config("old")["command"], "env": {"KEY": {"secret": "mail"}}}
        file.write(f"  - {json.dumps(tool | {'allow': ['route'], 'sandbox': False})}\n")
    assert "already exists" in service_host.run_lever("service-host", "init", check=False).stderr
    service_host.serve(write=False)
    instance = make_instance(**pasted, manager={"obtain": [{"tool": "mail", "op": "route"}]})
    instance.config["broker"]["tools"][0]["operations"] = ["route"]
    instance.write()
    instance.run_lever("up", check=False)

    own = extract_fingerprint(instance.run_lever("service-host", "pair").stdout)
    assert f"Run `lever service-host pair {own}` there." in instance.tool("mail")["error"]
    service_host.run_lever("service-host", "pair", own)
    instance.run_lever("connect", "mail", check=False)
    assert "Run `lever secret set mail`." in instance.tool("mail")["error"]
    service_host.run_lever("secret", "set", "mail", input="hunter2-hunter2")
    instance.run_lever("connect", "mail")

    manager = instance.enrol("manager")
    token = manager.obtain_token("mail", "route")
    reply = manager.call("mail", "route", {"to": "hunter2-hunter2", "_capability": token}, token=token)
    assert reply.text == '{"to": "****"}'
    assert len(read_journal(service_host, "old", "tools/call")) == 1
    assert read_journal(service_host, "old", token) == read_journal(service_host, "old", "lever/") == []
    assert "tool mail: manager calls route" in service_host.run_lever("logs").stdout
    assert "# The fingerprints" in (service_host.root / "service-host.yaml").read_text()


def test_processes_follow_agents_and_the_config(make_service_host, make_instance, background):
    service_host = make_service_host([make_remote_probe_config(["whoami", "crash", "slow"], shared=False)])
    config = make_hosted_config(service_host, "probe")
    config["tools"][0]["pin"] = False  # so that the service host, not the broker, refuses a hidden op
    instance = make_instance(**config, workers=[{"name": "worker", "dir": "worker", **config["manager"]}])
    service_host.trust_broker(instance)
    service_host.serve()
    manager, worker = instance.up().enrol("manager"), instance.enrol("worker")
    mine, other_value = get_tool_identity(manager)["pid"], get_tool_identity(worker)["pid"]
    assert mine != other_value

    assert worker.call_with_token("probe", "crash").reason == "outcome_unknown"
    other_value = wait_until(lambda: get_tool_identity(worker))["pid"]
    instance.config["workers"][0]["obtain"] = []
    instance.reload()
    wait_until(lambda: not is_process_alive(other_value))

    def edit(**changes):
        service_host.config |= changes
        service_host.write()
        service_host.process.send_signal(signal.SIGHUP)

    edit(lisen="typo")
    wait_until(lambda: "the previous config remains active" in service_host.log)
    del service_host.config["lisen"]
    slow = background(instance.clone_client(manager).call, "probe", "slow", token=manager.obtain_token("probe", "slow"))
    wait_until(lambda: "calls slow" in service_host.log)
    edit(tools=[make_remote_probe_config(["whoami"], shared=False)])
    assert slow.result().reason == "outcome_unknown"
    assert manager.call_with_token("probe", "slow").reason == "tool_refused"
    assert get_tool_identity(manager)["pid"] == mine

    fingerprints = service_host.config["brokers"]
    edit(brokers=[])
    wait_until(lambda: not is_process_alive(mine))
    assert manager.call_with_token("probe", "whoami").reason == "unavailable"
    edit(brokers=fingerprints)
    for number, status in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 0)):
        pid = wait_until(lambda: get_tool_identity(manager))["pid"]
        assert service_host.stop(number) == status
        wait_until(lambda pid=pid: not is_process_alive(pid))
        assert manager.call_with_token("probe", "whoami").reason == "unavailable"
        if status:
            service_host.serve()


def test_a_tool_that_is_shared_there_has_one_process(make_service_host, make_instance):
    service_host = make_service_host([make_remote_probe_config(["whoami"], shared=True)])
    config = make_hosted_config(service_host, "probe")
    instance = make_instance(**config, workers=[{"name": "worker", "dir": "worker", **config["manager"]}])
    service_host.trust_broker(instance)
    service_host.serve()
    instance.up()
    mine, other_value = (get_tool_identity(instance.enrol(agent)) for agent in ("manager", "worker"))
    assert (mine["pid"], other_value["agent"]) == (other_value["pid"], "worker")
    instance.down()
    wait_until(lambda: not is_process_alive(mine["pid"]))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "tools: []",
        "brokers:  # none\ntools:\n- {name: a, command: [cat], allow: []}\n",
        "brokers: []\n",
        f"brokers: [{FIRST_FINGERPRINT}]\n",
        f"brokers:\n# mine\n- {FIRST_FINGERPRINT}\n",
        f"\ufeffbrokers:\r\n\r\n    - {FIRST_FINGERPRINT.upper()}\r\n",
    ],
)
def test_a_fingerprint_is_added_to_the_file_as_it_was_typed(tmp_path, text):
    (path := tmp_path / "service-host.yaml").write_bytes(text.encode())
    assert [add_broker(path, SECOND_FINGERPRINT), add_broker(path, SECOND_FINGERPRINT)] == [True, False]
    assert read_host_config(path).brokers == (
        {FIRST_FINGERPRINT, SECOND_FINGERPRINT} if FIRST_FINGERPRINT in text.lower() else {SECOND_FINGERPRINT}
    )
    assert path.read_text().count("#") == text.count("#")
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("tools: [{name: a, command: [cat]}]", "needs an `allow` list"),
        ("tools: [{name: a, command: [cat], allow: ['*']}]", "not the name of one op"),
        ("tools: [{name: a, command: [cat], alow: [x]}]", "Did you mean `allow`"),
        ("tools: [{name: a, command: [cat], allow: [x], allowed_values: {a: 1}}]", "Set it in the broker's config"),
        ("brokers: [abc]", "64 hex digits"),
        ("listen: 7443", "an IP address and a port"),
        ("listen: 127.0.0.1:0", "from 1 to 65535"),
    ],
)
def test_an_error_in_the_config_is_named(tmp_path, text, expected_message):
    (path := tmp_path / "service-host.yaml").write_text(text)
    with pytest.raises(ConfigError, match=rf"(?s)service-host.yaml:1: .*{expected_message}"):
        read_host_config(path)
