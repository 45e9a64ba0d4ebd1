"""Elicitation, sampling and roots pass as `relay` allows, and only between a server and the agent that called it."""

import pytest

from lever.common.limits.calls import MAX_PENDING_SERVER_REQUESTS
from tests.integration.mcp.peers import (
    CLIENT_CAPABILITIES,
    INPUT_RESPONSES,
    McpClient,
    build_next_round_params,
    get_op_output,
    make_unique_key,
    read_journal,
    wait_for_journal_entry,
)
from tests.support.client import HANDSHAKE, STATELESS
from tests.support.waiting import wait_until

ELICIT_ARGUMENTS = {"rounds": [["elicitation"]]}
ELICIT_RESULT = [{"elicitation": INPUT_RESPONSES["elicitation"]}]


def test_all_kinds_pass_over_several_rounds(manager, tool, era):
    rounds = [["elicitation"], ["sampling", "roots"], ["elicitation"]]
    _, last = McpClient(manager, f"{tool}-all", era, CLIENT_CAPABILITIES).call_with_input_rounds(
        "ask", {"rounds": rounds}
    )
    assert get_op_output(last) == [{kind: INPUT_RESPONSES[kind] for kind in kinds} for kinds in rounds]


def test_by_default_only_elicitation_passes(instance, manager, tool, era):
    client = McpClient(manager, tool, era, CLIENT_CAPABILITIES)
    requested, last = client.call_with_input_rounds("ask", {"rounds": [["roots"], ["elicitation", "roots"]]})
    assert requested == ["elicitation/create"]
    assert get_op_output(last) == [{"roots": {"roots": []}}, {"roots": {"roots": []}, **ELICIT_RESULT[0]}]

    requested, last = client.call_with_input_rounds("ask", {"rounds": [["sampling"]]})
    assert requested == []
    assert (
        get_op_output(last)["reason"] == "no_input" if tool == "new" else get_op_output(last) == [{"sampling": "error"}]
    )
    assert read_journal(instance, tool, '"sampling":{}') == read_journal(instance, tool, "file:///mine") == []


def test_with_no_relay_nothing_is_asked(manager, tool, era):
    requested, last = McpClient(manager, f"{tool}-none", era, CLIENT_CAPABILITIES).call_with_input_rounds(
        "ask", ELICIT_ARGUMENTS
    )
    assert (requested, get_op_output(last)) == (
        [],
        [{"elicitation": {"action": "decline"} if tool == "new" else "error"}],
    )


@pytest.mark.parametrize(("tool", "era"), [("new", HANDSHAKE), ("old", HANDSHAKE), ("old", STATELESS)])
@pytest.mark.parametrize(("capabilities", "kind"), [({}, "elicitation"), ({"elicitation": {}}, "url")])
def test_a_client_is_not_asked_what_it_cannot_respond_to(manager, tool, era, capabilities, kind):
    requested, last = McpClient(manager, tool, era, capabilities).call_with_input_rounds("ask", {"rounds": [[kind]]})
    assert (requested, get_op_output(last)) == ([], [{kind: {"action": "decline"} if tool == "new" else "error"}])


def test_a_url_input_request_has_the_id_that_a_handshake_client_requires(manager):
    reply = McpClient(manager, "new", HANDSHAKE, CLIENT_CAPABILITIES).call("ask", {"rounds": [["url"]]}, stream=True)
    assert isinstance(next(reply.events())["params"]["elicitationId"], str)
    reply.close_connection()


def test_unsolicited_input_responses_are_filtered(instance, manager, tool, era):
    key, smuggled = make_unique_key(), INPUT_RESPONSES["elicitation"] | {"Roots": []}
    provided = {"inputResponses": {**INPUT_RESPONSES, "smuggled": smuggled}}
    assert McpClient(manager, tool, era, CLIENT_CAPABILITIES).call("emit", {}, provided | {"mark": key}).ok
    [call] = read_journal(instance, tool, f'"{key}"')
    assert call["params"].get("inputResponses") == (ELICIT_RESULT[0] if tool == "new" else None)


def test_a_handshake_server_cannot_ask_through_its_result(manager):
    input_requests = {"resultType": "input_required", "inputRequests": {"a": {"method": "sampling/createMessage"}}}
    assert McpClient(manager, "old", STATELESS, CLIENT_CAPABILITIES).call("raw", input_requests).reason == "no_input"


def test_state_is_bound_to_the_agent_the_tool_and_the_call(instance, manager, reader, tool):
    client = McpClient(manager, tool, STATELESS, CLIENT_CAPABILITIES)
    again = build_next_round_params(client.call("ask", ELICIT_ARGUMENTS).result)
    state, before = again["requestState"], read_journal(instance, tool, '"yes"')

    refused = [
        McpClient(reader, tool, STATELESS, CLIENT_CAPABILITIES).call("ask", ELICIT_ARGUMENTS, again),
        McpClient(manager, f"{tool}-all", STATELESS, CLIENT_CAPABILITIES).call("ask", ELICIT_ARGUMENTS, again),
        client.call("emit", ELICIT_ARGUMENTS, again),
        client.call("ask", {"rounds": [["url"]]}, again),
        *(
            client.call("ask", ELICIT_ARGUMENTS, again | {"requestState": bad})
            for bad in ("X" + state[1:], "[]", "é", "", {}, 1)
        ),
    ]

    assert {(reply.status, reply.json["error"]["code"]) for reply in refused} == {(400, -32602)}
    assert read_journal(instance, tool, '"yes"') == before
    assert get_op_output(client.call("ask", ELICIT_ARGUMENTS, again).json) == ELICIT_RESULT
    # a suspended call is removed once it is resumed
    assert client.call("ask", ELICIT_ARGUMENTS, again).ok == (tool == "new")


def test_a_suspended_call_that_is_left_does_not_take_the_input_requests_of_another(manager):
    client, twice = McpClient(manager, "old", STATELESS, CLIENT_CAPABILITIES), {"rounds": [["elicitation"]] * 2}
    first, left = client.call("ask", twice).result, client.call("ask", ELICIT_ARGUMENTS).result
    second = client.call("ask", twice, build_next_round_params(first)).result
    assert get_op_output(client.call("ask", twice, build_next_round_params(second)).json) == ELICIT_RESULT * 2
    assert get_op_output(client.call("ask", ELICIT_ARGUMENTS, build_next_round_params(left)).json) == ELICIT_RESULT


def test_only_the_agent_that_was_asked_can_respond(manager, reader, tool):
    client = McpClient(manager, tool, HANDSHAKE, CLIENT_CAPABILITIES)
    events = client.call("ask", ELICIT_ARGUMENTS, stream=True).events()
    id = next(events)["id"]
    McpClient(reader, tool, HANDSHAKE, CLIENT_CAPABILITIES).post(id=id, result={"action": "cancel"})
    client.post(id=id, result=INPUT_RESPONSES["elicitation"])
    assert [get_op_output(message) for message in events] == [ELICIT_RESULT]


def test_input_requests_end_with_their_call(instance, manager):
    client, key = McpClient(manager, "old", HANDSHAKE, CLIENT_CAPABILITIES), make_unique_key()
    errors = len(read_journal(instance, "old", '"error"'))
    for _ in range(MAX_PENDING_SERVER_REQUESTS + 1):
        events = client.call("ask", ELICIT_ARGUMENTS, stream=True).events()
        id = next(events)["id"]
        client.post(method="notifications/cancelled", params={"requestId": 1})
        assert not [message for message in events if "id" in message]

    client.post(id=id, result={"action": "accept", "content": {"word": key}})

    assert get_op_output(client.call_with_input_rounds("ask", ELICIT_ARGUMENTS)[1]) == ELICIT_RESULT
    assert read_journal(instance, "old", f'"{key}"') == []
    assert len(read_journal(instance, "old", '"error"')) == errors + MAX_PENDING_SERVER_REQUESTS + 1


def test_a_client_that_takes_no_stream_is_served_without_its_roots(manager):
    client = McpClient(manager, "old-all", HANDSHAKE, CLIENT_CAPABILITIES)
    assert client.call("emit", headers={"Accept": "application/json"}).ok


def test_a_shared_server_shows_no_agent_the_logs_of_another(instance, manager, reader, tool, era, background):
    tool, key = f"{tool}-shared", make_unique_key()
    owner, other = McpClient(manager, tool, era), McpClient(reader, tool, era)
    other.set_level("debug")
    waiting = background(other.call, "hold", {"key": key})
    wait_for_journal_entry(instance, tool, f'"{key}"')
    assert owner.call("emit", {"logs": ["error"]}).ok
    assert owner.call("free", {"key": key}).ok
    assert other.logs(waiting.result()) == []


def test_cancelled_call_on_a_shared_server_notifies_no_other_agent(instance, manager, reader, background):
    tool, late, key = "old-shared", make_unique_key(), make_unique_key()
    owner, other = (
        McpClient(manager, tool, HANDSHAKE, CLIENT_CAPABILITIES),
        McpClient(reader, tool, HANDSHAKE, CLIENT_CAPABILITIES),
    )
    assert (
        get_op_output(owner.call_with_input_rounds("ask", ELICIT_ARGUMENTS)[1])
        == get_op_output(other.call_with_input_rounds("ask", ELICIT_ARGUMENTS)[1])
        == ELICIT_RESULT
    )
    cancelled = background(owner.call, "hold", {"key": late, "logs": ["error"], **ELICIT_ARGUMENTS})
    wait_for_journal_entry(instance, tool, f'"{late}"')
    assert other.call_with_input_rounds("ask", ELICIT_ARGUMENTS)[0] == []  # it could be either's question
    owner.post(method="notifications/cancelled", params={"requestId": 1})
    cancelled.result()
    waiting = background(other.call, "hold", {"key": key})
    wait_for_journal_entry(instance, tool, f'"{key}"')
    responded = len(read_journal(instance, tool, '"id":"q'))

    assert other.call("free", {"key": late}).is_stream is False
    wait_until(lambda: len(read_journal(instance, tool, '"id":"q')) > responded)
    assert other.call("free", {"key": key}).ok

    assert waiting.result().is_stream is False
