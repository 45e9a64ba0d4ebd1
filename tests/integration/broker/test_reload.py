"""A reload drops no call, and restarts only the tools that changed."""

import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.checks import make_grant, start_slow_call
from tests.support.instance import make_probe_config
from tests.support.waiting import is_process_alive, wait_until

RELOAD_COUNT = 20
RESTART_EVERY = 5


def call_until_stopped(client, tool, token, stop):
    """Call until told to stop, and return what was sent."""
    sent = []
    while not stop.wait(0.002):
        sent.append(str(len(sent)))
        assert client.call(tool, "echo", {"text": sent[-1]}, token=token).text == sent[-1]
    return sent


def test_reloads_under_load_run_every_call_once_and_keep_unchanged_tools(make_instance):
    names, grants = ("probe", "edited"), [make_grant("*"), make_grant("*", "edited")]
    instance = make_instance(tools=map(make_probe_config, names), manager={"obtain": grants}).up()
    manager, stop, release = instance.enrol("manager"), threading.Event(), instance.root / "release"
    steady, edited = (instance.tool(name)["pid"] for name in names)
    long_calls = [
        start_slow_call(manager, manager.obtain_token(name, "slow"), {"until": str(release)}, tool=name)
        for name in names
    ]
    with ThreadPoolExecutor() as pool:
        callers = {
            name: pool.submit(
                call_until_stopped, instance.clone_client(manager), name, manager.obtain_token(name, "echo"), stop
            )
            for name in names
        }
        try:
            for iteration in range(RELOAD_COUNT):
                instance.config["manager"]["obtain"] = [*grants, make_grant("big", where={"size": iteration})]
                instance.config["broker"]["tools"][1]["env"]["EDITION"] = str(iteration // RESTART_EVERY)
                instance.reload()
        finally:
            stop.set()
    release.touch()
    assert [call.text for call in long_calls] == ["done"] * 2
    for name, caller in callers.items():
        assert len(caller.result()) > RELOAD_COUNT
        assert [
            call["arguments"]["text"] for call in instance.get_calls(name) if call["op"] == "echo"
        ] == caller.result()
    assert instance.tool("probe")["pid"] == steady
    assert '"EDITION": "3"' in manager.call_with_token("edited", "whoami").text
    wait_until(lambda: not is_process_alive(edited))
