"""One instance with every kind of upstream and grant, and the requests that the sweep sends to it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from bench import targets, upstreams
from bench.load import Target
from bench.servers.responses import MANY_OPS
from tests.integration.service_host.service_host_fixture import ServiceHostFixture
from tests.support.client import HANDSHAKE, STATELESS, Agent
from tests.support.instance import Instance

TargetFactory = Callable[[int], Target]  # from the size of the argument
SECRET_COUNT = 10
_GRANT_RESTRICTIONS = {"where": {"table": {"glob": "ord*"}}, "limit": ["1000000000/hour", "1000000000/turn"]}


@contextlib.contextmanager
def start_full_instance(directory: Path) -> Iterator[Instance]:
    with upstreams.start_upstreams() as tools, contextlib.ExitStack() as stack:
        stdio, origin = tools["stdio"], f"http://{tools['http']['backend'].removesuffix('/mcp')}"
        (directory / "far").mkdir()
        remote = ServiceHostFixture(
            directory / "far", [{"name": "far", "command": stdio["command"], "cwd": stdio["cwd"], "allow": ["echo"]}]
        )
        keys = {f"SERVICE_{n}_KEY": f"sk-{n}-9f8e7d6c5b4a39281706f5e4d3c2b1a0" for n in range(SECRET_COUNT)}
        extra_tools: dict[str, dict[str, Any]] = {
            "stateless": stdio | {"command": [*stdio["command"], "--stateless"]},
            "sse": {"url": f"{origin}/sse", "transport": "sse"},
            "guarded": stdio | {"env": keys},
            "recorded": stdio,
            "many": stdio | {"command": [*stdio["command"], "--many"], "operations": None},
            "far": {"host": "far"},
        }
        entries = [
            {key: value for key, value in (entry | {"name": name}).items() if value is not None}
            for name, entry in (tools | extra_tools).items()
        ]
        grant_options: dict[str, dict[str, Any]] = {"guarded": _GRANT_RESTRICTIONS, "recorded": {"record": True}}
        grants = [{"tool": entry["name"], "op": "*", **grant_options.get(entry["name"], {})} for entry in entries]
        instance = Instance(
            directory / "near",
            tools=entries,
            broker={
                "service_hosts": [remote.entry],
                "models": [{"name": "model", "style": "anthropic", "url": origin}],
            },
            manager={"obtain": [*grants, {"tool": "model", "op": "infer"}]},
            workers=[{"name": "flooder", "obtain": grants[:1]}],
        )
        stack.callback(instance.close)
        remote.trust_broker(instance)
        stack.callback(remote.serve().stop)
        yield instance.up()


def make_direct_target_factory(agent: Agent, tool: str, era: str = STATELESS, **extra_arguments: str) -> TargetFactory:
    token = {"Lever-Capability": agent.obtain_token(tool, "echo")}
    return lambda size: targets.build_call_target(size, agent, tool, era, token, "echo", **extra_arguments)


def build_call_factories(instance: Instance, agent: Agent) -> dict[str, TargetFactory]:
    """Return a target factory for every call path that accepts an argument of any size."""
    gateway, make_factory = (
        instance.boot_gateway("manager", "--harness", "none"),
        functools.partial(make_direct_target_factory, agent),
    )

    def infer(size: int) -> Target:
        message = {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": "x" * size}]}
        return targets.build_post_target(gateway, "/models/model/v1/messages", message, {}, b"hellox")

    return {
        "captool": make_factory("captool"),
        "stdio": make_factory("stdio"),
        "stdio, handshake client": make_factory("stdio", HANDSHAKE),
        "stdio, stateless server": make_factory("stateless"),
        "stdio, both of those": make_factory("stateless", HANDSHAKE),
        "http": make_factory("http"),
        "sse": make_factory("sse"),
        "service host": make_factory("far"),
        "rule and two budgets": make_factory("guarded", table="orders"),
        "evidence": make_factory("recorded"),
        "gateway": lambda size: targets.build_call_target(size, gateway, "captool", STATELESS, {}),
        "gateway, combined": lambda size: targets.build_call_target(
            size, gateway, None, STATELESS, {}, "captool__echo"
        ),
        "gateway, model": infer,
    }


def build_other_targets(agent: Agent) -> dict[str, Target]:
    def build_list_target(tool: str | None, last_op: str) -> Target:
        return targets.build_request_target(agent, tool, "tools/list", {}, STATELESS, {}, f'{last_op}"'.encode())

    return {
        "mint a token": targets.build_post_target(agent, "/tokens", {"tool": "captool", "op": "echo"}, {}, b'"token"'),
        "list 1 op": build_list_target("stdio", "echo"),
        f"list {MANY_OPS:,} ops": build_list_target("many", f"echo{MANY_OPS - 1}"),
        "the same, combined": build_list_target(None, f"echo{MANY_OPS - 1}"),
    }
