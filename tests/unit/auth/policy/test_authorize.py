from dataclasses import replace

import pytest

from lever.auth.policy.argument_rules import parse_argument_rules
from lever.auth.policy.authorize import Allow, RevocationState, authorize_call, check_agent, evaluate_grants
from lever.auth.policy.grants import Grant, Policy
from lever.auth.tokens.claims import BAD_TOKEN
from lever.auth.tokens.mint import mint_claims, narrow_claims
from lever.common.errors import Reason

READ = frozenset({"read"})
ORDERS_GRANT = Grant("ann", "db", READ, parse_argument_rules({"table": "orders"}), (), "lever.yaml:1")
SMALL_LIMIT_GRANT = Grant("ann", "db", None, parse_argument_rules({"limit": {"max": 5}}), (), "lever.yaml:2")
DELEGATION_GRANT = Grant(
    "boss", "db", READ, parse_argument_rules({"table": ["orders", "users"]}), ("bob", "boss"), "lever.yaml:3"
)
POLICY = Policy(
    "shop", frozenset({"ann", "bob", "boss", "eve"}), (ORDERS_GRANT, SMALL_LIMIT_GRANT, DELEGATION_GRANT), 60
)
NO_REVOCATIONS = RevocationState({}, frozenset(), frozenset())


def mint_token(agent, standing=NO_REVOCATIONS, **request):
    return mint_claims(POLICY, standing, agent, "db", "read", token_id="t1", now=0, **request)


def authorize_test_call(
    agent,
    verified_token,
    *,
    policy=POLICY,
    standing=NO_REVOCATIONS,
    tool="db",
    op="read",
    tool_argument_rules=None,
    **arguments,
):
    return authorize_call(
        policy, standing, agent, tool, op, {"table": "orders"} | arguments, tool_argument_rules or {}, verified_token, 1
    )


def test_allow_names_every_grant_that_matched():
    assert authorize_test_call("ann", mint_token("ann"), limit=5) == Allow(
        "lever.yaml:1", (ORDERS_GRANT, SMALL_LIMIT_GRANT)
    )
    assert authorize_test_call("ann", mint_token("ann"), table="keys", limit=5) == Allow(
        "lever.yaml:2", (SMALL_LIMIT_GRANT,)
    )
    assert authorize_test_call("ann", mint_token("ann"), table="keys", limit=6).error == (
        "table must be one of: orders; or limit must be a number, at most 5"
    )
    with pytest.raises(TypeError):
        bool(authorize_test_call("ann", mint_token("ann")))


def test_refusal_names_the_first_thing_to_put_right():
    assert authorize_test_call("ann", None).reason is Reason.NO_TOKEN
    assert authorize_test_call("ann", BAD_TOKEN).reason is Reason.BAD_TOKEN
    assert authorize_test_call("eve", None).reason is authorize_test_call("eve", BAD_TOKEN).reason is Reason.NO_GRANT
    assert authorize_test_call("eve", mint_token("ann")).reason is Reason.WRONG_AGENT
    assert authorize_test_call("ann", mint_token("ann"), op="write").reason is Reason.BAD_TOKEN
    assert authorize_test_call("bob", mint_token("bob", delegator="boss"), op="write").reason is Reason.NO_GRANT


def test_unknown_tool_looks_like_one_that_is_not_granted():
    assert authorize_test_call("eve", None, tool="nothing") == authorize_test_call("eve", None)


def test_tool_argument_rules_bind_every_grant():
    tool_argument_rules = parse_argument_rules({"table": ["users", "orders"]})
    assert isinstance(
        authorize_test_call("ann", mint_token("ann"), tool_argument_rules=tool_argument_rules, table="users", limit=1),
        Allow,
    )
    refusal = authorize_test_call(
        "ann", mint_token("ann"), tool_argument_rules=tool_argument_rules, table="keys", limit=1
    )
    assert refusal.error == "table must be one of: orders, users"


def test_narrowing_never_widens():
    verified_token = mint_token("bob", delegator="boss", rules=parse_argument_rules({"table": ["orders", "keys"]}))
    copy = narrow_claims(verified_token, token_id="t2", now=0, rules=parse_argument_rules({"table": {"glob": "*"}}))
    for claims in (verified_token, copy):
        assert authorize_test_call("bob", claims) == Allow("lever.yaml:3", (DELEGATION_GRANT,))
        assert {authorize_test_call("bob", claims, table=table).reason for table in ("keys", "users")} == {
            Reason.ARGUMENT_NOT_ALLOWED
        }


def test_delegation_is_one_hop_and_gives_the_delegator_nothing():
    assert mint_token("bob", delegator="boss").by == "boss"
    for agent, delegator in [
        ("boss", None),
        ("boss", "boss"),
        ("bob", None),
        ("eve", "boss"),
        ("eve", "bob"),
        ("bob", "ann"),
    ]:
        assert mint_token(agent, delegator=delegator).reason is Reason.NO_GRANT
    assert authorize_test_call("boss", mint_token("bob", delegator="boss")).reason is Reason.WRONG_AGENT


@pytest.mark.parametrize(
    "change",
    [
        {"revoked_tokens": {"t1"}},
        {"revoked_tokens": {"t2"}},
        {"epochs": {"bob": 1}},
        {"epochs": {"boss": 1}},
        {"revoked_agents": {"bob"}},
        {"revoked_agents": {"boss"}},
    ],
)
def test_narrowed_delegation_dies_with_anything_behind_it(change):
    copy = narrow_claims(mint_token("bob", delegator="boss"), token_id="t2", now=0)
    assert isinstance(authorize_test_call("bob", copy), Allow)
    assert authorize_test_call("bob", copy, standing=replace(NO_REVOCATIONS, **change)).reason is Reason.REVOKED


def test_token_is_limited_by_the_current_grants():
    verified_token = mint_token("bob", delegator="boss")
    tighter = replace(POLICY, grants=(replace(DELEGATION_GRANT, where=parse_argument_rules({"table": "users"})),))
    assert isinstance(authorize_test_call("bob", verified_token, policy=tighter, table="users"), Allow)
    assert authorize_test_call("bob", verified_token, policy=tighter).reason is Reason.ARGUMENT_NOT_ALLOWED
    own_grant_only = replace(POLICY, grants=(replace(ORDERS_GRANT, holder="bob"),))
    assert authorize_test_call("bob", verified_token, policy=own_grant_only).reason is Reason.NO_GRANT


def test_agent_stands_only_in_its_current_epoch():
    back = replace(NO_REVOCATIONS, epochs={"ann": 1})
    assert check_agent(POLICY, back, "ann", 1) is None
    assert check_agent(POLICY, back, "ann", 0).reason is Reason.REVOKED
    assert check_agent(POLICY, back, "gone", 0).reason is Reason.REVOKED
    assert mint_token("ann", replace(back, revoked_agents={"ann"})).reason is Reason.REVOKED


def test_explain_without_arguments_asks_only_for_a_grant():
    assert evaluate_grants(POLICY, "bob", "db", "read", None, {}, delegator="boss") == Allow(
        "lever.yaml:3", (DELEGATION_GRANT,)
    )
    assert evaluate_grants(POLICY, "bob", "db", "read", {}, {}, delegator="boss").reason is Reason.ARGUMENT_NOT_ALLOWED
    assert evaluate_grants(POLICY, "bob", "db", "read", None, {}).reason is Reason.NO_GRANT


def test_agent_sees_only_the_tools_that_it_may_use():
    assert [POLICY.list_agent_tools(agent) for agent in ("ann", "bob", "boss", "eve")] == [("db",), ("db",), (), ()]
    assert [POLICY.get_held_grants(agent) for agent in ("ann", "bob", "boss")] == [
        (ORDERS_GRANT, SMALL_LIMIT_GRANT),
        (),
        (DELEGATION_GRANT,),
    ]
