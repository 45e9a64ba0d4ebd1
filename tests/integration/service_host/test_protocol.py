"""The protocol's own tests, run through a service host, and what its `allow` and `relay` take away."""

import pytest

from tests.integration.mcp import test_calls as calls
from tests.integration.mcp import test_input_requests as input_requests
from tests.integration.mcp import test_resources as resources
from tests.integration.mcp.conftest import OPEN, era, manager, reader, tool  # noqa: F401
from tests.integration.mcp.peers import (
    CLIENT_CAPABILITIES,
    INPUT_RESPONSES,
    SERVERS,
    McpClient,
    get_op_output,
    make_grants,
    make_server_config,
    read_journal,
)
from tests.integration.service_host.service_host_fixture import make_hosted_config
from tests.support.client import HANDSHAKE
from tests.support.outcomes import wait_for_last_outcome

# ruff: noqa: F811

ALL_OPS = ["ask", "emit", "grow", "hold", "free", "raw", "numbers", "route", "resources/read", "prompts/get"]
RELAY_KINDS = ["elicitation", "sampling", "roots"]
# For each kind of tool: its `allow` and `relay` on the service host, and its `relay` at the broker.
VARIANTS = {
    "": (ALL_OPS, RELAY_KINDS, ["elicitation"]),
    "-all": (ALL_OPS, RELAY_KINDS, RELAY_KINDS),
    "-tight": (["ask", "emit", "grow", "grown"], ["elicitation"], RELAY_KINDS),
}


@pytest.fixture(scope="module")
def service_host(make_shared_service_host):
    return make_shared_service_host()


@pytest.fixture(scope="module")
def instance(service_host, make_shared_instance):
    tools = [
        {"name": name + suffix, "host": "far", "gate": "coarse", "relay": relay, "pin": False}
        for name in SERVERS
        for suffix, (_, _, relay) in VARIANTS.items()
    ]
    ruled = [{"tool": name, "op": op, "where": where} for name in SERVERS for op, where in OPEN.items()]
    ruled += [{"tool": name, "op": ["emit", "ask"]} for name in SERVERS]
    config = make_hosted_config(service_host) | {"tools": tools, "manager": {"obtain": make_grants(tools)}}
    instance = make_shared_instance(**config, workers=[{"name": "reader", "dir": "reader", "obtain": ruled}])
    for name in SERVERS:
        for suffix, (allow, relay, _) in VARIANTS.items():
            service_host.config["tools"].append(
                make_server_config(name + suffix, allow=allow, relay=relay, cwd=str(instance.root))
            )
            del service_host.config["tools"][-1]["gate"]
    service_host.trust_broker(instance)
    service_host.serve()
    return instance.up()


test_server_metadata = calls.test_instructions_pass_and_only_what_is_relayed_is_advertised
test_progress = calls.test_progress_uses_the_clients_progress_token
test_logs = calls.test_each_client_gets_the_logs_of_its_own_level
test_cancellation = calls.test_a_cancellation_ends_one_of_two_calls_with_the_same_id
test_output_wrapping = calls.test_content_that_is_no_object_is_wrapped_for_a_handshake_client
test_rounds = input_requests.test_all_kinds_pass_over_several_rounds
test_signed_state = input_requests.test_state_is_bound_to_the_agent_the_tool_and_the_call
test_lists = resources.test_lists_are_paginated_and_filtered_by_rules
test_rules = resources.test_rules_bind_reads_prompts_and_completion
test_subscriptions = resources.test_a_client_is_notified_only_of_what_it_subscribed_to_and_may_read


def test_changed_lists_are_announced(manager, tool, era):
    client = McpClient(manager, tool, era)
    _, events = client.listen()
    for kind in ("tools", "prompts", "resources"):
        assert client.call("emit", {"changed": [kind]}).ok
        assert next(events)["method"] == f"notifications/{kind}/list_changed"
    client.stream.close_connection()


def test_a_new_op_is_listed_only_if_it_is_allowed(manager, tool):
    client = McpClient(manager, f"{tool}-tight", HANDSHAKE)
    assert all(client.call("grow", {"name": name}).ok for name in ("other", "grown"))
    assert [op["name"] for op in client.send("tools/list").result["tools"]] == ["ask", "emit", "grow", "grown"]


@pytest.mark.parametrize("suffix", ["", "-tight"], ids=["broker", "service host"])
def test_the_relay_of_either_end_is_an_upper_bound(instance, manager, tool, era, suffix):
    client = McpClient(manager, tool + suffix, era, CLIENT_CAPABILITIES)
    requested, last = client.call_with_input_rounds("ask", {"rounds": [["roots"], ["elicitation", "roots"]]})
    assert requested == ["elicitation/create"]
    assert get_op_output(last) == [
        {"roots": {"roots": []}},
        {"roots": {"roots": []}, "elicitation": INPUT_RESPONSES["elicitation"]},
    ]

    requested, last = client.call_with_input_rounds("ask", {"rounds": [["sampling"]]})
    assert requested == []
    assert (
        get_op_output(last)["reason"] == "no_input" if tool == "new" else get_op_output(last) == [{"sampling": "error"}]
    )
    assert read_journal(instance, tool + suffix, "file:///mine") == []


def test_the_broker_cannot_exceed_allow(instance, service_host, manager, tool, era):
    tool = f"{tool}-tight"
    client = McpClient(manager, tool, era)
    server_metadata = client.server_metadata if era == HANDSHAKE else client.send("server/discover").result
    assert set(server_metadata["capabilities"]) == {"tools", "logging"}
    assert resources.list_all(client) == ([], [], [])

    replies = [
        client.call("route", {"to": "open"}),
        *(client.send(*entry) for entry in resources.build_requests_for("open")),
    ]
    if era == HANDSHAKE:
        replies.append(client.send("resources/subscribe", {"uri": "doc://open/a"}))

    assert {reply.reason for reply in replies} == {"tool_refused"}
    assert replies[0].refusal["error"] == f"The service host of {tool} does not allow route. Tell the owner."
    assert read_journal(instance, tool, "open") == read_journal(instance, tool, '"method":"resources/') == []
    assert f"tool {tool}: manager calls route: refused" in service_host.log


def test_only_the_service_hosts_own_refusal_is_audited_as_refused(instance, manager):
    refusal = McpClient(manager, "new-tight", HANDSHAKE).call("route", {"to": "open"}).result
    assert "lever/refused" not in refusal
    assert wait_for_last_outcome(instance) == ("refused", "tool_refused")

    McpClient(manager, "new", HANDSHAKE).call("raw", refusal | {"lever/refused": True})
    assert wait_for_last_outcome(instance) == ("error", None)
