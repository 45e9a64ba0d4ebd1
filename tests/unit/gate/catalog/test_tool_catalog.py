"""A definition that changes is withheld until the owner approves it."""

from unittest.mock import Mock

import pytest

from lever.gate.catalog import pending_review
from lever.gate.catalog.enabled_ops import find_config_mismatches
from lever.store.database import StoreError
from tests.unit.gate.harness import make_listing

pytestmark = pytest.mark.anyio

READ_ONLY_WORKER = {"read_only": True, "obtain": [{"tool": "db", "op": "read"}]}


@pytest.fixture
def catalog(broker):
    return broker.components.tool_catalog


def get_tool(broker):
    return broker.authorizer.config.tools["db"]


def list_withheld(broker, catalog):
    return pending_review.list_withheld_definitions(
        catalog.approved_definitions, get_tool(broker), catalog.list_listings("db")
    )


def list_warnings(broker, catalog):
    return pending_review.list_approval_warnings(
        catalog.approved_definitions, get_tool(broker), catalog.list_listings("db")
    )


def list_visible_ops(broker, agent="manager"):
    return [op.name for op in broker.authorizer.list_visible_ops(agent, "db", broker.runner.listing)]


def approve_read_only(broker, catalog):
    broker.reload(worker=READ_ONLY_WORKER)
    definitions = pending_review.list_read_only_definitions(catalog.approved_definitions, catalog.list_listings("db"))
    catalog.approved_definitions.approve_definitions(get_tool(broker), definitions, read_only=True)
    broker.components.config_holder.notify_listeners("db")


async def test_first_listing_is_approved(broker, catalog):
    assert (list_visible_ops(broker), list_warnings(broker, catalog)) == (["read"], [])


async def test_changed_definitions_are_withheld(broker, catalog):
    broker.set_listing(listing := make_listing("changed", instructions="new"))
    assert (list_visible_ops(broker), catalog.get_approved_instructions("db", listing)) == ([], None)
    assert "its instructions, read, write" in list_warnings(broker, catalog)[0]


async def test_review_distinguishes_new_and_changed_definitions(broker, catalog):
    broker.set_listing(make_listing("changed", instructions="new"))
    changes = [
        pending_review.describe_change(catalog.approved_definitions, get_tool(broker), definition)
        for definition in list_withheld(broker, catalog)
    ]
    assert [(change["op"], change["change"]) for change in changes] == [
        (None, "new"),
        ("read", "changed"),
        ("write", "changed"),
    ]


async def test_approved_change_is_served(broker, catalog):
    broker.set_listing(listing := make_listing("changed", instructions="new"))
    catalog.approved_definitions.approve_definitions(get_tool(broker), list_withheld(broker, catalog), read_only=False)
    assert (list_visible_ops(broker), catalog.get_approved_instructions("db", listing)) == (["read"], "new")


async def test_next_listing_is_approved_after_approvals_are_deleted(broker, catalog):
    catalog.approved_definitions.delete_approvals("db")
    broker.set_listing(make_listing("changed"))
    assert list_visible_ops(broker) == ["read"]


async def test_read_only_agent_needs_an_approval(broker, catalog):
    broker.reload(worker=READ_ONLY_WORKER)
    assert list_visible_ops(broker, "worker") == []
    approve_read_only(broker, catalog)
    assert list_visible_ops(broker, "worker") == ["read"]


async def test_reverting_a_change_does_not_restore_a_read_only_approval(broker, catalog):
    approve_read_only(broker, catalog)
    broker.set_listing(make_listing("changed"))
    broker.set_listing(make_listing())
    assert list_visible_ops(broker, "worker") == []


async def test_withdrawal_takes_effect_even_if_it_cannot_be_stored(broker, catalog, monkeypatch):
    approve_read_only(broker, catalog)
    monkeypatch.setattr(
        "lever.store.approved_definitions.ApprovedDefinitionStore.save", Mock(side_effect=StoreError("full"))
    )
    with pytest.raises(StoreError):
        catalog.approved_definitions.withdraw_read_only("db", ["read"])
    assert list_visible_ops(broker, "worker") == []
    assert "a restart would undo them" in list_warnings(broker, catalog)[0]


async def test_first_listing_is_withheld_if_it_cannot_be_stored(broker, catalog, monkeypatch):
    catalog.approved_definitions.delete_approvals("db")
    monkeypatch.setattr(
        "lever.store.approved_definitions.ApprovedDefinitionStore.save", Mock(side_effect=StoreError("full"))
    )
    broker.set_listing(make_listing())
    assert list_visible_ops(broker) == []
    assert "nothing of it is served" in list_warnings(broker, catalog)[0]


async def test_only_read_only_ops_are_enabled_by_default(broker):
    broker.reload(op="*", tool={"operations": None})
    assert list_visible_ops(broker) == ["read"]


async def test_config_names_that_the_tool_lacks_are_reported(broker):
    broker.reload(tool={"operations": ["read", "raed"], "allowed_values": {"tabel": ["orders"]}})
    op_warning, argument_warning = find_config_mismatches(get_tool(broker), broker.runner.listing)
    assert "'raed'" in op_warning
    assert "'tabel'" in argument_warning
