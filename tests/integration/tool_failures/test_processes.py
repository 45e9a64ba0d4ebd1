"""Which process or session serves whom, and when it starts and stops."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.fakes import get_server_identity, is_tool_working, start_streaming_call
from tests.support.waiting import is_process_alive, wait_until

PER_AGENT_TOOLS = ["stdio-handshake", "stdio-stateless", "served-handshake"]
SESSION_TOOLS = ["external-handshake", "url-handshake", "url-sse", "fixed-handshake", "fixed-sse"]
SHARED_TOOLS = ["stdio-handshake-shared", "url-handshake-shared"]


@pytest.fixture(scope="module")
def multi_agent_instance(shared_fakes):
    fakes = shared_fakes
    for name in (*PER_AGENT_TOOLS, *SESSION_TOOLS, *SHARED_TOOLS, "stdio-handshake-rush", "served-stateless-rush"):
        fakes.add(name, {"shared": name in SHARED_TOOLS})
    fakes.add("stdio-handshake-named", {"env": {"WHO": "{agent}"}}, who="{agent}")
    fakes.add("stdio-handshake-manual", {"autostart": False}).add("stdio-handshake-wrapper", start="wrapper")
    fakes.add("stdio-handshake-long", ops=5000).up()
    fakes.analyst = fakes.enrol("analyst")
    return fakes


@pytest.mark.parametrize("tool", PER_AGENT_TOOLS)
def test_the_first_caller_takes_the_warm_process_and_the_second_gets_its_own(multi_agent_instance, tool):
    warm = multi_agent_instance.tool(tool)["pid"]
    assert get_server_identity(multi_agent_instance.analyst, tool)["pid"] == warm
    own = get_server_identity(multi_agent_instance.manager, tool)["pid"]
    assert own != warm
    assert {entry["agent"]: entry["pid"] for entry in multi_agent_instance.tool(tool)["instances"]} == {
        "analyst": warm,
        "manager": own,
    }


@pytest.mark.parametrize("tool", SESSION_TOOLS + SHARED_TOOLS)
def test_agents_of_one_process_have_a_session_each_unless_it_is_shared(multi_agent_instance, tool):
    first, second = (
        get_server_identity(multi_agent_instance.manager, tool),
        get_server_identity(multi_agent_instance.analyst, tool),
    )
    assert first["pid"] == second["pid"]
    assert (first["session"] == second["session"]) == (tool in SHARED_TOOLS)


def test_the_agents_name_is_put_into_command_and_env(multi_agent_instance):
    for agent in (multi_agent_instance.analyst, multi_agent_instance.manager):
        matches = get_server_identity(agent, "stdio-handshake-named")
        assert matches["settings"]["who"] == matches["env"]["WHO"] == agent.name


@pytest.mark.parametrize("tool", ["stdio-handshake-rush", "served-stateless-rush"])
def test_fifty_first_calls_start_one_process(multi_agent_instance, tool):
    assert is_tool_working(multi_agent_instance.manager, tool)
    with ThreadPoolExecutor(50) as pool:
        pids = set(
            pool.map(
                lambda _: get_server_identity(multi_agent_instance.clone_client(multi_agent_instance.analyst), tool)[
                    "pid"
                ],
                range(50),
            )
        )
    assert (len(pids), len(multi_agent_instance.recorded_requests(tool, "start"))) == (1, 2)


def test_a_long_list_is_read_once(multi_agent_instance):
    for _ in range(5):
        assert sum(op.startswith("extra") for op in multi_agent_instance.manager.ops("stdio-handshake-long")) == 5000
    assert multi_agent_instance.manager.call_with_token("stdio-handshake-long", "extra4999").ok
    assert len(multi_agent_instance.recorded_requests("stdio-handshake-long", "tools/list")) == 1


def test_a_tool_without_autostart_runs_from_connect_to_disconnect(multi_agent_instance):
    tool = "stdio-handshake-manual"
    assert multi_agent_instance.manager.call_with_token(tool, "echo").reason == "unavailable"
    assert (multi_agent_instance.tool(tool)["state"], multi_agent_instance.recorded_requests(tool, "start")) == (
        "stopped",
        [],
    )
    multi_agent_instance.run_lever("connect", tool)
    pids = [
        get_server_identity(agent, tool)["pid"]
        for agent in (multi_agent_instance.manager, multi_agent_instance.analyst)
    ]
    multi_agent_instance.run_lever("disconnect", tool)
    assert not any(map(is_process_alive, pids))
    multi_agent_instance.send_request("reload")
    assert multi_agent_instance.manager.call_with_token(tool, "echo").reason == "unavailable"
    assert multi_agent_instance.send_request("connect", tool=tool)["state"] == "connected"
    assert is_tool_working(multi_agent_instance.manager, tool)


def test_grandchild_that_ignores_sigterm_is_killed_with_its_tool(multi_agent_instance):
    grandchild = multi_agent_instance.recorded_requests("stdio-handshake-wrapper", "grandchild")[0]["pid"]
    assert is_process_alive(grandchild)
    multi_agent_instance.send_request("disconnect", tool="stdio-handshake-wrapper")
    assert not is_process_alive(grandchild)


def test_a_revoked_agents_process_stops_and_no_other(fakes):
    tools = ["stdio-handshake", "stdio-handshake-named"]
    fakes.add(tools[0]).add(tools[1], who="{agent}").add("fixed-handshake").up()
    analyst = fakes.enrol("analyst")
    retained, gone = ([get_server_identity(agent, tool)["pid"] for tool in tools] for agent in (fakes.manager, analyst))
    common = get_server_identity(analyst, "fixed-handshake")["pid"]
    assert is_tool_working(fakes.manager, "fixed-handshake")
    fakes.run_lever("revoke", "analyst")
    wait_until(lambda: not any(map(is_process_alive, gone)) and fakes.recorded_requests("fixed-handshake", "DELETE"))
    assert [get_server_identity(fakes.manager, tool)["pid"] for tool in (*tools, "fixed-handshake")] == [
        *retained,
        common,
    ]
    fakes.run_lever("revoke", "manager")
    wait_until(lambda: not any(map(is_process_alive, retained)))


def test_reloads_under_load_fail_no_call(fakes):
    steady, *edited = tools = ["stdio-handshake-steady", "stdio-handshake", "stdio-stateless", "fixed-handshake"]
    for name in tools:
        fakes.add(name)
    agents, stop = (fakes.up().manager, fakes.enrol("analyst")), threading.Event()

    def keep_calling(agent, tool):
        pids = set()
        while not stop.wait(0.01):
            pids.add(get_server_identity(agent, tool)["pid"])
        return pids

    with ThreadPoolExecutor(8) as pool:
        callers = [
            (tool, pool.submit(keep_calling, fakes.clone_client(entry), tool)) for entry in agents for tool in tools
        ]
        try:
            for iteration in range(20):
                fakes.tools[edited[iteration % 3]]["env"] = {"EDITION": str(iteration)}
                fakes.write()
                fakes.send_request("reload")
        finally:
            stop.set()
    for tool, caller in callers:
        assert (len(caller.result()) == 1) == (tool == steady)
    for tool in edited:
        assert get_server_identity(agents[0], tool)["env"]["EDITION"] == fakes.tools[tool]["env"]["EDITION"]
    now = {entry["pid"] for tool in edited for entry in fakes.tool(tool)["instances"]}
    old = {entry["pid"] for tool in edited for entry in fakes.recorded_requests(tool, "start")} - now
    wait_until(lambda: not any(map(is_process_alive, old)))


def test_a_newcomer_does_not_keep_a_replaced_server_on_its_fixed_port(fakes):
    tool, end = "fixed-handshake", fakes.root / "end"
    manager, analyst = fakes.add(tool).up().manager, fakes.enrol("analyst")
    slow, _ = start_streaming_call(manager, tool, "slow", {"until": str(end), "say": "done"})
    fakes.tools[tool]["env"] = {"EDITION": "2"}
    fakes.write()
    with ThreadPoolExecutor() as pool:
        pool.submit(fakes.send_request, "reload")
        wait_until(lambda: fakes.tool(tool)["state"] == "connecting")
        new_agent = pool.submit(get_server_identity, analyst, tool)
        wait_until(lambda: len(fakes.tool(tool)["instances"]) == 2)
        end.touch()
    assert slow.text == "done"
    assert new_agent.result()["env"]["EDITION"] == get_server_identity(manager, tool)["env"]["EDITION"] == "2"


def test_fifty_tools_start_side_by_side(fakes):
    """No server responds until all have been started."""
    tools = [f"stdio-handshake-{number}" for number in range(50)]
    for name in tools:
        fakes.add(name, after=fakes.root / "all")
    with ThreadPoolExecutor() as pool:
        up = pool.submit(fakes.up)
        try:
            wait_until(lambda: all(fakes.recorded_requests(name, "start") for name in tools), 30)
        finally:
            (fakes.root / "all").touch()
    assert all(is_tool_working(up.result().manager, name) for name in tools)
