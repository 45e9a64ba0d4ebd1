"""Limits hold under load, and outlive the broker, the token, edits and the clock."""

import asyncio
import contextlib
import json
from collections import Counter

import pytest

from lever.auth.policy.grants import Grant, Policy
from lever.auth.policy.rate_limits import RateLimit
from lever.common.limits.approvals import MAX_TRACKED_CONVERSATION_KEYS
from lever.gate.rate_limiter import RateLimiter
from lever.store.audit.log import AuditLog
from lever.store.database import open_database
from lever.store.rate_limits import RateLimitStore
from lever.store.state_paths import StatePaths
from tests.integration.approvals.helpers import call_admin, reload_config
from tests.support.checks import make_grant, make_worker
from tests.support.instance import make_probe_config

ECHO_ARGUMENTS = {"text": "hi"}


@pytest.fixture(scope="module")
def instance(make_shared_instance):
    obtain = [
        make_grant("*"),
        make_grant("echo", limit="20/hour"),
        make_grant("big", limit=["1/turn", "2/conversation"]),
    ]
    delegate = [make_grant("read", to=["one", "two"], limit="2/day")]
    manager = {"obtain": [*obtain, make_grant("whoami", limit="1/hour")], "delegate": delegate}
    return make_shared_instance(
        tools=[make_probe_config()], manager=manager, workers=[make_worker("one"), make_worker("two")]
    ).up()


@pytest.fixture(scope="module")
def manager(instance):
    return instance.enrol("manager")


def test_limits_are_shown(instance, manager):
    assert "limit 1/turn, limit 2/conversation" in instance.run_lever("explain", "manager", "probe", "big").stdout
    assert json.loads(manager.call("lever", "grants").text)["obtain"][1]["limit"] == ["20/hour"]


def call_limited_op(agent, conversation_id, turn_id):
    headers = {"Lever-Conversation": conversation_id, "Lever-Turn": turn_id}
    return agent.call_with_token("probe", "big", {"size": 1}, headers=headers)


def test_turn_limit_refuses_second_call_in_same_turn(manager):
    assert call_limited_op(manager, "turn-limit", turn_id="1").ok
    assert call_limited_op(manager, "turn-limit", turn_id="1").reason == "over_limit"


def test_refused_call_is_not_charged_to_conversation(manager):
    reasons = [call_limited_op(manager, "refused-call", turn_id).reason for turn_id in ("1", "1", "2")]
    assert reasons == [None, "over_limit", None]


def test_conversation_limit_applies_across_turns(manager):
    assert call_limited_op(manager, "conversation-limit", turn_id="1").ok
    assert call_limited_op(manager, "conversation-limit", turn_id="2").ok
    assert call_limited_op(manager, "conversation-limit", turn_id="3").reason == "over_limit"


def test_turn_counter_is_scoped_to_conversation(manager):
    assert call_limited_op(manager, "first", turn_id="1").ok
    assert call_limited_op(manager, "second", turn_id="1").ok


def test_calls_without_ids_share_one_counter(manager):
    assert call_limited_op(manager, None, turn_id=None).ok
    assert call_limited_op(manager, None, turn_id=None).reason == "over_limit"


def test_counts_by_conversation_and_turn_survive_a_kill(instance):
    def get_reason(turn):
        headers = {"Lever-Conversation": "restarted", "Lever-Turn": turn}
        return instance.enrol("manager").call_with_token("probe", "big", {"size": 1}, headers=headers).reason

    assert get_reason("1") is None
    instance.kill()
    instance.up()
    assert [get_reason(turn) for turn in "123"] == ["over_limit", None, "over_limit"]


def test_recipients_share_a_delegate_grants_budget(instance, manager):
    agents = [instance.enrol(name) for name in ("one", "two") if manager.delegate("probe", "read", name).ok]
    assert [agent.call_with_token("probe", "read").reason for agent in agents * 2] == [
        None,
        None,
        "over_limit",
        "over_limit",
    ]


def test_a_call_that_is_not_sent_is_not_charged(instance, manager):
    call_admin(instance, "disconnect", tool="probe")
    assert manager.call_with_token("probe", "whoami").reason == "unavailable"
    call_admin(instance, "connect", tool="probe")
    assert [manager.call_with_token("probe", "whoami").reason for _ in range(2)] == [None, "over_limit"]


def test_rate_limit_is_exact_under_concurrency_and_persists_across_kill_and_edits(instance, manager, background):
    token = manager.obtain_token("probe", "echo")
    replies = [
        background(instance.clone_client(manager).call, "probe", "echo", ECHO_ARGUMENTS, token=token) for _ in range(50)
    ]
    assert Counter(reply.result().reason for reply in replies) == {None: 20, "over_limit": 30}
    assert sum(call["op"] == "echo" for call in instance.get_calls()) == 20
    instance.kill()
    grants = instance.config["manager"]["obtain"]
    grants[1]["where"] = ECHO_ARGUMENTS
    grants.reverse()
    instance.up()
    assert (
        "20/hour on your grant is used up. Try again in 3"
        in manager.call_with_token("probe", "echo", ECHO_ARGUMENTS).refusal["error"]
    )
    grants[2] |= {"limit": "21/hour", "op": ["echo", "slow"]}
    reload_config(instance)
    assert [manager.call_with_token("probe", "echo", ECHO_ARGUMENTS).reason for _ in range(2)] == [None, "over_limit"]


def test_neither_the_clock_nor_a_flood_of_names_resets_a_time_limit(tmp_path):
    calls, clock = MAX_TRACKED_CONVERSATION_KEYS + 10, [2e9]
    limited = Grant("a", "t", None, {}, (), "here", limits=(RateLimit(1, "turn"), RateLimit(calls, "hour")))
    policy = Policy("test", frozenset("a"), (limited,), 60)

    async def run(db):
        audit = AuditLog(db, 1000, 1000)
        rate_limiter = RateLimiter(RateLimitStore(db, audit), lambda: clock[0])
        counters, passed = rate_limiter.get_counters(policy, [limited]), 0
        while rate_limiter.check(counters, names := ("", str(passed))) is None:
            passed += bool([rate_limiter.charge(counter, names) for counter in counters])
            clock[0] -= 10
        audit.flush()
        assert len(counters[0].counts) <= MAX_TRACKED_CONVERSATION_KEYS
        return passed

    with contextlib.closing(open_database(StatePaths(tmp_path / "state"))) as db:
        assert [asyncio.run(run(db)), asyncio.run(run(db))] == [calls, 0]
        clock[0] = 2e9 + 3700
        assert asyncio.run(run(db)) == calls
