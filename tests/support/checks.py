"""Helpers and assertions shared by the broker's end-to-end tests."""

import contextlib

import jwt

from tests.support.client import STATELESS
from tests.support.waiting import wait_until


def make_grant(op, tool="probe", **overrides):
    return {"tool": tool, "op": op, **overrides}


def make_worker(name, **overrides):
    return {"name": name, "dir": name, **overrides}


def decode_claims(token):
    return jwt.decode(token, options={"verify_signature": False})


def get_last_audit_record(instance):
    return instance.read_audit_records("-n", 1)[0]


def wait_for_audit_outcome(instance, token):
    """Wait for the first call made with `token` to end, and return its outcome and reason."""

    def get_final_outcome():
        record = next(
            row
            for row in instance.read_audit_records("--token", decode_claims(token)["jti"])
            if row["action"] == "call"
        )
        return record["outcome"] != "started" and (record["outcome"], record["reason"])

    return wait_until(get_final_outcome)


@contextlib.contextmanager
def assert_tool_not_called(instance):
    """Assert that no call reaches the probe tool during the block."""
    calls_before = instance.get_calls()
    yield
    assert instance.get_calls() == calls_before


def assert_refused(instance, agent, reason, op, arguments=None, *, tool="probe", **options):
    """Assert that the call is refused with `reason`, is audited and does not reach the probe. Return the audit
    record.
    """
    with assert_tool_not_called(instance):
        reply = agent.call(tool, op, arguments, **options)
        record = get_last_audit_record(instance)
    assert (reply.status, reply.reason) == (200, reason), reply
    assert "structuredContent" not in reply.result
    expected = {"agent": agent.name, "action": "call", "tool": tool, "op": op, "outcome": "refused", "reason": reason}
    assert {key: record[key] for key in expected} == expected
    return record


def start_slow_call(agent, token, arguments=None, *, tool="probe", **options):
    """Call `slow`, and return the open reply once the tool has reported progress."""
    reply = agent.call(tool, "slow", arguments, token=token, meta={"progressToken": "p"}, stream=True, **options)
    assert next(reply.events()).get("method") == "notifications/progress"
    return reply


def open_notification_stream(agent, era=STATELESS):
    """Open the stream that notifies `agent` of changes to the probe's tool list."""
    if era == STATELESS:
        reply = agent.rpc("probe", "subscriptions/listen", {"notifications": {"toolsListChanged": True}}, stream=True)
        assert next(reply.events())["method"] == "notifications/subscriptions/acknowledged"
    else:
        reply = agent.request("GET", "/mcp/probe/", headers=agent.open_session("probe"), stream=True)
    assert reply.is_stream
    return reply


def list_cancelled_agents(instance):
    """Return the agent name of each call that the probe recorded as cancelled."""
    return [call["agent"] for call in instance.get_calls() if call["op"] == "cancelled"]
