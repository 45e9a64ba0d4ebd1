"""Calls whose server requests input: they are charged once, and their state is bound to the call."""

import dataclasses

import pytest

from lever.protocol import jsonrpc
from lever.protocol.jsonrpc import RpcError
from tests.unit.gate.harness import get_reason, make_message, wait_until

pytestmark = pytest.mark.anyio

ELICITATION = {"elicitation": {}}


def get_state(result):
    return jsonrpc.decode_field(result.response.result, "requestState")


async def start_stateless_call(broker):
    async def respond(caller):
        if "requestState" in caller.request.params:
            return make_message(content=[caller.request.params["requestState"]])
        return make_message(resultType="input_required", requestState="server-state")

    broker.upstream.handler = respond
    return get_state(await broker.call())


async def start_suspended_call(broker):
    async def respond(caller):
        return await caller.request_input("elicitation/create", {})

    broker.upstream.may_request_input, broker.upstream.handler = True, respond
    return get_state(await broker.call(capabilities=ELICITATION))


def resume_call(broker, state):
    return broker.call(capabilities=ELICITATION, requestState=state, inputResponses={"input-1": {"content": ["yes"]}})


async def test_later_round_restores_the_server_state_and_is_not_charged(broker):
    broker.reload(limit="1/hour")
    result = await broker.call(requestState=await start_stateless_call(broker))
    assert jsonrpc.decode_field(result.response.result, "content") == ["server-state"]


async def test_state_is_rejected_for_other_arguments(broker):
    with pytest.raises(RpcError):
        await broker.call(requestState=await start_stateless_call(broker), arguments={"table": "users"})


async def test_state_is_rejected_by_another_deployment(broker):
    state = await start_stateless_call(broker)
    broker.runner.tool = dataclasses.replace(broker.runner.tool, deployment="standby")
    with pytest.raises(RpcError):
        await broker.call(requestState=state)


async def test_unsent_later_round_has_an_unknown_outcome(broker):
    state = await start_stateless_call(broker)
    broker.runner.upstream = None
    result = await broker.call(requestState=state)
    assert (get_reason(result), result.was_sent) == ("outcome_unknown", True)


async def test_suspended_call_resumes_with_the_input_response(broker):
    result = await resume_call(broker, await start_suspended_call(broker))
    assert jsonrpc.decode_field(result.response.result, "content") == ["yes"]
    assert (len(broker.upstream.callers), broker.runner.active_call_count) == (1, 0)
    assert broker.get_audit() == [("call", "asked", None), ("call", "ok", None)]


async def test_suspended_call_resumes_only_once(broker):
    await resume_call(broker, state := await start_suspended_call(broker))
    with pytest.raises(RpcError):
        await resume_call(broker, state)


async def test_removed_grant_stops_a_suspended_call(broker):
    await start_suspended_call(broker)
    broker.reload(op="write")
    await wait_until(lambda: broker.get_audit() == [("call", "error", "no_grant")])
    assert broker.runner.active_call_count == 0


async def test_oldest_suspended_call_is_abandoned_at_the_limit(broker, monkeypatch):
    monkeypatch.setattr("lever.gate.multi_round.MAX_SUSPENDED_CALLS", 1)
    oldest_state, newest_state = await start_suspended_call(broker), await start_suspended_call(broker)
    with pytest.raises(RpcError):
        await resume_call(broker, oldest_state)
    assert (await resume_call(broker, newest_state)).outcome == "ok"


async def test_cancelling_a_round_cancels_the_call_at_the_server(broker):
    broker.upstream.may_request_input = True
    (await broker.start_blocked_call(capabilities=ELICITATION)).cancel()
    await wait_until(lambda: broker.runner.active_call_count == 0)
    assert broker.get_audit() == [("call", "cancelled", None)]
