"""A reload or a revocation is active when its command returns, applies to open connections and survives a restart."""

import ssl
from contextlib import closing

import pytest

from lever.auth.pki.keys import generate_key, make_csr
from lever.auth.pki.ticket import Ticket
from tests.support.checks import (
    assert_refused,
    decode_claims,
    list_cancelled_agents,
    make_grant,
    make_worker,
    open_notification_stream,
    start_slow_call,
    wait_for_audit_outcome,
)
from tests.support.client import ERAS, HANDSHAKE, Client
from tests.support.instance import make_probe_config
from tests.support.waiting import wait_until

ZERO_DELAY_ARGUMENTS = {"seconds": 0}


@pytest.fixture
def instance(make_instance):
    return make_instance(
        tools=[make_probe_config()],
        manager={"obtain": [make_grant("slow"), make_grant("read")], "delegate": [make_grant("slow", to=["intern"])]},
        workers=[make_worker("analyst", obtain=[make_grant("slow")]), make_worker("intern")],
    ).up()


def restart_broker(instance):
    instance.kill()
    instance.up()


def redeem_ticket(path):
    ticket = Ticket.load(path.read_bytes())
    with closing(Client(ticket.broker, ssl.create_default_context(cadata=ticket.ca))) as client:
        return client.post("/enrol", {"ticket": ticket.secret, "csr": make_csr(generate_key())})


def test_revoking_an_agent_cancels_only_its_own_and_delegated_calls(instance):
    manager, analyst, intern = map(instance.enrol, ("manager", "analyst", "intern"))
    token = manager.obtain_token("probe", "slow")
    calls = [
        start_slow_call(manager, token),
        start_slow_call(manager, token, era=HANDSHAKE),
        start_slow_call(intern, manager.delegate("probe", "slow", "intern").json["token"]),
    ]
    stateless_stream, handshake_stream = (open_notification_stream(manager, era) for era in ERAS)
    release_file = instance.root / "release"
    unaffected_call = start_slow_call(analyst, analyst.obtain_token("probe", "slow"), {"until": str(release_file)})

    instance.run_lever("revoke", "manager")

    assert [reply.reason for reply in (*calls, stateless_stream)] == ["revoked"] * 4
    assert list(handshake_stream.events()) == []
    wait_until(lambda: sorted(list_cancelled_agents(instance)) == ["intern", "manager", "manager"])
    release_file.touch()
    assert unaffected_call.text == "done"
    assert wait_for_audit_outcome(instance, token) == ("error", "revoked")


def test_revoked_agent_is_refused_on_its_open_connection(instance):
    manager, unused_ticket = instance.enrol("manager"), instance.create_ticket("manager")
    token = manager.obtain_token("probe", "slow")

    instance.run_lever("revoke", "manager")

    assert_refused(instance, manager, "revoked", "slow", ZERO_DELAY_ARGUMENTS, token=token)
    assert manager.request_tokens("probe", "slow").reason == manager.rpc("probe", "tools/list").reason == "revoked"
    assert redeem_ticket(unused_ticket).reason == "bad_ticket"


def test_reenrolment_restores_no_old_certificate_token_or_ticket(instance):
    old_manager, intern = instance.enrol("manager"), instance.enrol("intern")
    old_token, old_ticket = old_manager.obtain_token("probe", "slow"), instance.create_ticket("manager")
    delegated_token = old_manager.delegate("probe", "slow", "intern").json["token"]
    instance.run_lever("revoke", "manager")
    restart_broker(instance)

    new_manager = instance.enrol("manager")

    new_token = new_manager.obtain_token("probe", "slow")
    assert new_manager.call("probe", "slow", ZERO_DELAY_ARGUMENTS, token=new_token).ok
    for agent, token in ((old_manager, new_token), (new_manager, old_token), (intern, delegated_token)):
        assert_refused(instance, agent, "revoked", "slow", ZERO_DELAY_ARGUMENTS, token=token)
    assert redeem_ticket(old_ticket).reason == "bad_ticket"


def test_revoking_a_token_revokes_its_narrowed_copies_but_not_the_grant(instance):
    manager, intern = instance.enrol("manager"), instance.enrol("intern")
    delegated_token = manager.delegate("probe", "slow", "intern").json["token"]
    narrowed_token = intern.obtain_token("probe", "slow", ttl=600)
    calls = [start_slow_call(intern, token) for token in (delegated_token, narrowed_token)]

    instance.run_lever("revoke", "--token", decode_claims(delegated_token)["jti"])

    assert [call.reason for call in calls] == ["revoked"] * 2
    wait_until(lambda: list_cancelled_agents(instance) == ["intern"] * 2)
    restart_broker(instance)
    for token in (delegated_token, narrowed_token):
        assert_refused(instance, intern, "revoked", "slow", ZERO_DELAY_ARGUMENTS, token=token)
    assert intern.request_tokens("probe", "slow").reason == "no_grant"
    assert manager.delegate("probe", "slow", "intern").ok
    assert intern.call_with_token("probe", "slow", ZERO_DELAY_ARGUMENTS).ok


def test_revoking_all_ends_every_agent_and_every_ticket(instance):
    agents = [instance.enrol("manager"), instance.enrol("analyst")]
    tokens = {agent: agent.obtain_token("probe", "slow") for agent in agents}
    replies = [
        *(start_slow_call(agent, token) for agent, token in tokens.items()),
        *map(open_notification_stream, agents),
    ]
    unused_ticket = instance.create_ticket("intern")

    instance.run_lever("revoke", "--all")

    assert [reply.reason for reply in replies] == ["revoked"] * 4
    wait_until(lambda: sorted(list_cancelled_agents(instance)) == ["analyst", "manager"])
    restart_broker(instance)
    for agent, token in tokens.items():
        assert_refused(instance, agent, "revoked", "slow", ZERO_DELAY_ARGUMENTS, token=token)
    assert redeem_ticket(unused_ticket).reason == "bad_ticket"


def test_reload_cancels_removed_grants_and_applies_new_rules(instance):
    manager, analyst, intern = map(instance.enrol, ("manager", "analyst", "intern"))
    read_token, delegated_token = (
        manager.obtain_token("probe", "read"),
        manager.delegate("probe", "slow", "intern").json["token"],
    )
    tokens = {
        manager: manager.obtain_token("probe", "slow"),
        intern: delegated_token,
        analyst: analyst.obtain_token("probe", "slow"),
    }
    calls = [start_slow_call(agent, token) for agent, token in tokens.items()]
    changed, lost = [open_notification_stream(manager, era) for era in ERAS], open_notification_stream(intern)
    assert manager.call("probe", "read", {"table": "users"}, token=read_token).ok

    removed = instance.config["workers"].pop(0)
    instance.config["manager"] = {"obtain": [make_grant("read", where={"table": "orders"})]}
    instance.reload()

    assert [reply.reason for reply in (*calls, lost)] == ["no_grant", "no_grant", "revoked", "no_grant"]
    wait_until(lambda: sorted(list_cancelled_agents(instance)) == ["analyst", "intern", "manager"])
    assert [next(stream.events())["method"] for stream in changed] == ["notifications/tools/list_changed"] * 2
    assert manager.ops("probe") == ["read"]
    assert manager.call("probe", "read", {"table": "orders"}, token=read_token).ok
    assert_refused(instance, manager, "argument_not_allowed", "read", {"table": "users"}, token=read_token)

    instance.config["workers"].append(removed)
    restart_broker(instance)
    for agent, reason in ((manager, "no_grant"), (intern, "no_grant"), (analyst, "revoked")):
        assert_refused(instance, agent, reason, "slow", ZERO_DELAY_ARGUMENTS, token=tokens[agent])
