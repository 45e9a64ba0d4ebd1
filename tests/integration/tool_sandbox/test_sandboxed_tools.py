"""What a third-party command can and cannot reach from its sandbox."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.integration.egress.external_server import serve_https_site
from tests.integration.service_host.service_host_fixture import ServiceHostFixture, make_hosted_config
from tests.support.programs import require_program
from tests.support.waiting import wait_until

PROBE_SERVER_COMMAND = [os.path.realpath(sys.executable), str(Path(__file__).with_name("sandbox_probe_server.py"))]


def make_probe_server_config(name, *args, **keys):
    return {"name": name, "command": [*PROBE_SERVER_COMMAND, *map(str, args)], "gate": "coarse", **keys}


def make_config(*tools):
    require_program("bwrap")
    grants = {"obtain": [{"tool": tool["name"], "op": "*"} for tool in tools]}
    return {"tools": tools, "manager": grants, "workers": [{"name": "worker", **grants}]}


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"<{name}>")


def list_command_lines():
    return subprocess.run(["ps", "-ww", "-eo", "args"], capture_output=True, text=True, errors="replace").stdout


@pytest.fixture(scope="module")
def world(make_shared_instance, tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    create_files(directory, "page")
    with serve_https_site(directory, directory) as site:
        env = {"API_KEY": {"file": "keys/api"}, "CURL_CA_BUNDLE": str(directory / "site.crt")}
        instance = make_shared_instance(
            **make_config(
                make_probe_server_config(
                    "own", "workspace/{agent}", "data", env=env, sandbox={"read": ["manual"], "egress": [site]}
                ),
                make_probe_server_config("dot", ".", shared=True),
                make_probe_server_config("web", "--port", "{port}", transport="http", egress=[]),
            )
        )
        create_files(instance.root, "keys/api", "keys/notes", "data/a", "manual/a", "workspace/a", "workspace/worker/a")
        instance.up()
        agents = {name: instance.enrol(name) for name in ("manager", "worker")}

        def run(tool, line, agent="worker"):
            reply = agents[agent].call_with_token(tool, "run", {"line": line})
            assert reply.ok, reply
            return reply.text

        yield SimpleNamespace(instance=instance, root=instance.root, site=site, run=run)


def test_it_sees_what_it_names_and_no_more(world):
    files = "workspace/worker/a data/a manual/a workspace/a keys/notes keys/api lever.yaml .lever-state/keys.json"
    assert world.run("own", f"cat {files}") == "<workspace/worker/a><data/a><manual/a>"
    line = (
        f"for f in workspace/worker data manual {Path(PROBE_SERVER_COMMAND[1]).parent}; do test -w $f && echo $f; done"
    )
    assert world.run("own", line).split() == ["workspace/worker", "data"]
    assert all(tool["sandboxed"] for tool in world.instance.get_status()["tools"])
    assert "In a sandbox: own, dot, web" in world.instance.run_lever("status").stdout


def test_a_directory_around_the_workspace_shows_none_of_the_instances_own_files(world):
    files = "workspace/a keys/notes keys/api lever.yaml .lever-state/keys.json"
    assert world.run("dot", f"cat {files}") == "<workspace/a><keys/notes>"
    world.run("dot", "mkdir lever.d; touch data/new workspace/new")
    assert [name for name in ("lever.d", "data/new", "workspace/new") if (world.root / name).exists()] == [
        "workspace/new"
    ]


def test_its_secret_comes_by_the_environment_alone(world):
    assert world.run("own", "printf %s $API_KEY | tr a-z A-Z") == "<KEYS/API>"
    assert "<keys/api>" not in list_command_lines()


def test_it_reaches_only_its_egress_and_that_is_audited(world):
    require_program("curl")
    fetch = f"curl -s https://{world.site}/page"
    assert world.run("own", fetch) == "<page>"
    assert world.run("own", f"{fetch} --noproxy '*'") == "<page>"
    assert world.run("web", f"{fetch} --noproxy '' -w '%{{http_connect}}'") == "403"
    rows = [row for row in world.instance.read_audit_records() if row["action"] == "egress"]
    assert [(row["tool"], row["agent"], row["op"], row["reason"]) for row in rows] == [
        ("own", "worker", world.site, None),
        ("own", "worker", world.site, None),
        ("web", "worker", world.site, "no_grant"),
    ]


@pytest.mark.parametrize("tool", ["own", "web"])
def test_it_stops_gracefully_and_each_agents_home_lasts(world, tool):
    world.run(tool, "touch ~/mine")
    next(item for item in world.instance.config["broker"]["tools"] if item["name"] == tool)["relay"] = []
    world.instance.reload()
    assert world.run(tool, "ls ~").split() == ["farewell", "mine"]
    assert "mine" not in world.run(tool, "ls ~", "manager")


def test_a_start_that_fails_says_why_and_nothing_outlives_the_broker(make_instance):
    marker = f"{os.getpid()}.5"
    fetches = {"name": "fetches", "command": [require_program("curl"), "-sS", "https://packages.test/"], "egress": []}
    instance = make_instance(
        **make_config(
            make_probe_server_config("linked", "workspace/link/a"),
            make_probe_server_config("greedy", sandbox={"write": ["."]}),
            make_probe_server_config("fine", sandbox=True),
            fetches,
        )
    )
    create_files(instance.root, "private/a/b")
    (instance.root / "workspace/link").symlink_to(instance.root / "private")
    instance.run_lever("up", check=False)
    errors = {tool["name"]: tool["error"] for tool in instance.get_status()["tools"]}
    assert "with no symlink below" in errors["linked"] and "cannot be under `write`" in errors["greedy"]
    assert "blocked a connection to packages.test:443" in errors["fetches"]
    instance.enrol("manager").call_with_token("fine", "run", {"line": f"setsid sleep {marker} >/dev/null 2>&1 &"})
    wait_until(lambda: f"sleep {marker}" in list_command_lines())
    instance.kill()
    wait_until(lambda: f"sleep {marker}" not in list_command_lines())


def test_without_bubblewrap_it_does_not_run(make_instance, monkeypatch):
    touches = {"name": "touches", "command": [require_program("touch"), "workspace/ran.txt"]}
    instance = make_instance(tools=[touches])
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "/nowhere")
        instance.run_lever("up", check=False)
    tool = instance.tool("touches")
    assert tool["state"] == "error" and "install bubblewrap" in tool["error"]
    assert not (instance.root / "workspace/ran.txt").exists()


def test_a_service_host_sandboxes_a_tool_and_logs_its_tunnels(world, make_instance, tmp_path):
    tool = {"name": "far", "command": PROBE_SERVER_COMMAND, "allow": ["run"], "egress": [world.site]}
    remote = ServiceHostFixture(tmp_path, [tool])
    instance = make_instance(**make_hosted_config(remote, "far"))
    other = make_instance(**make_hosted_config(remote, "far"))
    remote.trust_broker(instance)
    remote.trust_broker(other)
    try:
        remote.serve()
        line = f"{require_program('curl')} -sk https://{world.site}/page; cat service-host.yaml"
        assert (
            instance.up().enrol("manager").call_with_token("far", "run", {"line": f"touch ~/mine; {line}"}).text
            == "<page>"
        )
        assert other.up().enrol("manager").call_with_token("far", "run", {"line": "touch ~/own; ls ~"}).text == "own\n"
    finally:
        remote.stop()
    assert f"egress to {world.site}" in (tmp_path / ".lever-state/logs/far.log").read_text()


def test_serving_the_workspace_gives_an_agent_no_more_than_its_jail_has(make_instance):
    keys = make_config(make_probe_server_config("all", "."), make_probe_server_config("named", "workspace/{agent}"))
    keys["workers"].append({"name": "other", "dir": "team/other"})
    pusher = ["lever-tool-github", "--token-file", "token"]
    instance = make_instance(
        **keys | {"tools": [*keys["tools"], {"name": "gh", "command": pusher, "autostart": False}]}
    )
    create_files(instance.root, "token", "workspace/a", "workspace/worker/a", "workspace/team/other/a")
    instance.up()
    agents = {name: instance.enrol(name) for name in ("manager", "worker")}

    def run(agent, line):
        return agents[agent].call_with_token("all", "run", {"line": f"cd workspace; {line}"}).text

    read = "cat ../token a worker/a team/other/a"
    write = "for f in . worker team/other late; do touch $f/new && echo $f; done; mv team crew && echo moved"
    assert (run("worker", read), run("worker", write)) == ("<workspace/worker/a>", "worker\n")
    assert run("manager", read) == "<workspace/a><workspace/worker/a><workspace/team/other/a>"
    instance.config["workers"] += [{"name": "late"}, {"name": "namesake", "dir": "manager"}]
    instance.reload()
    assert run("manager", write) == ".\n"
    assert not agents["manager"].call_with_token("named", "run", {"line": "true"}).ok
    assert "another agent's directory" in instance.tool("named")["error"]
