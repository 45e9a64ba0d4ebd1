import pytest

from lever.auth.policy.argument_rules import parse_argument_rules
from lever.auth.tokens.claims import Claims
from lever.common.errors import Reason
from lever.common.limits.identity import MAX_AGENT_KEYS, TICKET_TTL_SECONDS
from lever.store.agents import BAD_TICKET, AgentStore, EnrolledAgent
from lever.store.database import StoreError
from lever.store.delegations import DelegationStore

NOW = 1_800_000_000


@pytest.fixture
def agents(db):
    return AgentStore(db)


@pytest.fixture
def delegations(db):
    return DelegationStore(db)


def enrol_agent(agents, agent, key, now=NOW):
    return agents.redeem_ticket(agents.issue_ticket(agent, now), key, now)


def make_delegation(id, by="manager", to="worker", expires=NOW + 60, table="orders"):
    return Claims(id, "shop", to, 0, "db", "read", expires, by, 0, None, (parse_argument_rules({"table": table}),), ())


def test_a_ticket_enrols_one_key_which_may_ask_again(agents):
    secret = agents.issue_ticket("worker", NOW)
    assert agents.redeem_ticket(secret, b"first", NOW) == EnrolledAgent("worker", 0)
    assert agents.redeem_ticket(secret, b"second", NOW) == BAD_TICKET
    assert agents.find_key_owner(b"second") is None
    assert agents.redeem_ticket(secret, b"first", NOW) == EnrolledAgent("worker", 0)


def test_a_ticket_expires(agents):
    secret = agents.issue_ticket("worker", NOW)
    assert agents.redeem_ticket(secret, b"key", NOW + TICKET_TTL_SECONDS) == BAD_TICKET
    assert agents.redeem_ticket(secret, b"key", NOW + TICKET_TTL_SECONDS - 1) == EnrolledAgent("worker", 0)


def test_a_ticket_is_not_on_disk(agents, state_paths):
    secret = agents.issue_ticket("worker", NOW)
    stored = b"".join(path.read_bytes() for path in state_paths.state_directory.glob("lever.db*"))
    assert b"worker" in stored
    assert secret.encode() not in stored


def test_a_key_cannot_be_claimed_by_a_second_agent(agents):
    enrol_agent(agents, "worker", b"key")
    secret = agents.issue_ticket("manager", NOW)
    assert agents.redeem_ticket(secret, b"key", NOW).reason is Reason.BAD_REQUEST
    assert agents.find_key_owner(b"key") == EnrolledAgent("worker", 0)
    assert agents.redeem_ticket(secret, b"own", NOW) == EnrolledAgent("manager", 0)


def test_one_key_too_many_replaces_the_stalest(agents):
    enrol_agent(agents, "manager", b"other", NOW - 1)
    keys = [bytes([number]) for number in range(MAX_AGENT_KEYS)]
    for age, key in enumerate(keys):
        enrol_agent(agents, "worker", key, NOW + age)
    agents.record_renewal(keys[0], NOW + 1000)

    enrol_agent(agents, "worker", b"new", NOW + 1001)

    assert [key for key in [*keys, b"new", b"other"] if agents.find_key_owner(key) is None] == [keys[1]]
    assert agents.get_enrolment_times() == {"manager": NOW - 1, "worker": NOW + 1001}


def test_revocation_persists_and_a_new_ticket_restores_no_old_epoch(agents, reader):
    enrol_agent(agents, "worker", b"old")
    unused = agents.issue_ticket("worker", NOW)

    agents.revoke_agents(["worker"])
    agents.revoke_token("t1", NOW)

    assert AgentStore(reader).revocation_state == agents.revocation_state
    assert (agents.revocation_state.revoked_agents, agents.revocation_state.revoked_tokens) == ({"worker"}, {"t1"})
    assert agents.get_enrolment_times() == {}
    assert enrol_agent(agents, "worker", b"new") == EnrolledAgent("worker", 1)
    assert agents.revocation_state.revoked_agents == set()
    assert agents.find_key_owner(b"old") == EnrolledAgent("worker", 0)
    assert agents.redeem_ticket(unused, b"other", NOW) == BAD_TICKET


def test_revocation_write_error_is_reported(agents, db):
    db.execute("PRAGMA query_only = ON")
    with pytest.raises(StoreError):
        agents.revoke_agents(["worker"])
    assert agents.revocation_state.revoked_agents == set()


def test_agents_that_leave_the_config_are_revoked_once(agents, delegations):
    enrol_agent(agents, "manager", b"kept")
    enrol_agent(agents, "worker", b"gone")
    delegations.add(make_delegation("t1", to="never-enrolled"), NOW)

    agents.retain_agents(["manager"])
    agents.retain_agents(["manager"])

    assert agents.revocation_state.epochs == {"manager": 0, "worker": 1, "never-enrolled": 1}
    assert delegations.list_active(NOW) == []


def test_delegations_are_listed_for_their_recipient_newest_first_until_they_expire(delegations):
    first, second, other = (
        make_delegation("a"),
        make_delegation("b", expires=NOW + 10),
        make_delegation("c", to="analyst"),
    )
    for claims in (first, second, other):
        assert delegations.add(claims, NOW) is None
    assert delegations.list_active(NOW, "worker") == [second, first]
    assert delegations.list_active(NOW + 10) == [other, first]


def test_revoking_drops_delegations_to_and_from_the_agent_or_by_id(agents, delegations):
    for id, by, to in [("to", "a", "b"), ("from", "b", "c"), ("named", "a", "c"), ("kept", "a", "c")]:
        delegations.add(make_delegation(id, by, to), NOW)
    agents.revoke_agents(["b"])
    agents.revoke_token("named", NOW)
    assert [claims.id for claims in delegations.list_active(NOW)] == ["kept"]


@pytest.mark.parametrize(("count", "table"), [(2, "orders"), (1, "x" * 5000)], ids=["count", "size"])
def test_each_delegator_has_its_own_allowance(delegations, monkeypatch, count, table):
    monkeypatch.setattr("lever.store.delegations.MAX_ACTIVE_DELEGATIONS", 2)
    monkeypatch.setattr("lever.store.delegations.MAX_ACTIVE_DELEGATION_BYTES", 10_000)
    for number in range(count):
        assert delegations.add(make_delegation(str(number), table=table), NOW) is None
    extra = make_delegation("extra", expires=NOW + 120, table=table)

    assert delegations.add(extra, NOW).reason is Reason.OVER_LIMIT
    assert len(delegations.list_active(NOW)) == count
    assert delegations.add(make_delegation("other", by="analyst", table=table), NOW) is None
    assert delegations.add(extra, NOW + 60) is None
