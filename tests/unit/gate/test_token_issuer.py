"""Obtaining, delegating and listing tokens, and what a delegation makes visible."""

from unittest.mock import Mock

import pytest

from lever.auth.policy.authorize import Allow
from lever.common.errors import Refusal
from lever.gate.token_issuer import TokenRequest

pytestmark = pytest.mark.anyio

DELEGATING_MANAGER = {"delegate": [{"tool": "db", "op": "read", "to": "worker"}]}


async def delegate_read(broker, **fields):
    broker.reload(manager=DELEGATING_MANAGER)
    return await broker.issuer.delegate_token(broker.get_peer(), TokenRequest("db", "read", "worker", **fields))


async def test_grants_include_obtained_and_delegated_ops(broker):
    delegation = await delegate_read(broker)
    assert broker.issuer.describe_grants(broker.get_peer())["obtain"] == [{"tool": "db", "op": ["read"], "where": {}}]
    assert [entry["id"] for entry in broker.issuer.describe_grants(broker.get_peer("worker"))["delegated"]] == [
        delegation["id"]
    ]


async def test_wildcard_grant_lists_the_enabled_ops(broker):
    broker.reload(op="*", tool={"operations": ["write"]})
    assert broker.issuer.describe_grants(broker.get_peer())["obtain"][0]["op"] == ["write"]


async def test_revoked_agent_gets_no_grants(broker):
    peer = broker.get_peer()
    broker.authorizer.agent_store.revoke_agents(["manager"])
    assert broker.issuer.describe_grants(peer).reason == "revoked"
    assert broker.authorizer.get_agents_by_tool() == {}


async def test_malformed_rule_is_refused(broker):
    assert (await delegate_read(broker, where={"table": {"unknown": 1}})).reason == "bad_request"


async def test_delegation_notifies_listeners(broker):
    broker.issuer.add_delegation_listener(listener := Mock())
    await delegate_read(broker)
    listener.assert_called_once_with("worker", "db")


async def test_delegation_makes_only_its_arguments_visible(broker):
    await delegate_read(broker, where={"table": ["orders"]})
    visibility_filter = broker.authorizer.get_visibility_filter("worker", "db", "read")
    assert [visibility_filter.is_visible({"table": table}) for table in ("orders", "users")] == [True, False]


async def test_delegate_grant_without_a_delegation_makes_nothing_visible(broker):
    broker.reload(manager=DELEGATING_MANAGER)
    assert not broker.authorizer.get_visibility_filter("worker", "db", "read").is_visible()


@pytest.mark.parametrize(("op", "decision_type"), [("read", Allow), ("write", Refusal)])
async def test_explained_decision_needs_no_token(broker, op, decision_type):
    assert isinstance(broker.authorizer.explain_decision("manager", "db", op, None, None), decision_type)
