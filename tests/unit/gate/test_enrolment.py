import asyncio
import contextlib

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from hypothesis import given, settings
from hypothesis import strategies as st

from lever.auth.pki.certificate_authority import CertificateAuthority
from lever.auth.pki.keys import generate_key, load_key, make_csr, verify_csr
from lever.auth.policy.grants import Policy
from lever.common.errors import Reason, Refusal
from lever.common.limits.identity import MAX_AUDITED_REFUSALS
from lever.gate.enrolment import EnrolmentService, IssuedCertificate
from lever.store.agents import AgentStore
from lever.store.audit.log import AuditLog, query_records
from lever.store.database import open_database
from lever.store.state_paths import StatePaths

NOW = 1_800_000_000
TTL_SECONDS = 3600
POLICY = Policy("shop", frozenset({"manager", "worker"}), (), 60)
KEY = generate_key()
CSR = make_csr(KEY)
DER = x509.load_pem_x509_csr(CSR.encode()).public_bytes(serialization.Encoding.DER)


class EnrolmentFixture:
    """Enrolment on a real store, with one ticket for `worker` waiting."""

    def __init__(self, db):
        self.db = db
        self.agents = AgentStore(db)
        self.audit = AuditLog(db, 3600, 1000)
        self.enrolment = EnrolmentService(self.agents, CertificateAuthority.create("shop", NOW), self.audit)
        self.secret = self.agents.issue_ticket("worker", NOW)

    def enrol(self, csr=CSR, secret=None, policy=POLICY, now=NOW):
        return self.enrolment.enrol(secret or self.secret, csr, policy, TTL_SECONDS, now)

    def renew(self, csr=CSR, policy=POLICY, now=NOW):
        return self.enrolment.renew(csr, policy, TTL_SECONDS, now)

    def get_audit_trail(self):
        self.audit.flush()
        return [(matches.agent, matches.action, matches.outcome, matches.reason) for matches in query_records(self.db)]


@pytest.fixture
def enrolment_fixture(tmp_path):
    with contextlib.closing(open_database(StatePaths(tmp_path))) as db:
        yield EnrolmentFixture(db)


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


def encode_pem(request):
    return request.public_bytes(serialization.Encoding.PEM).decode()


def get_certificate_names(issued):
    cert = x509.load_pem_x509_certificate(issued.cert.encode())
    return [name.value for name in cert.extensions.get_extension_for_class(x509.SubjectAlternativeName).value]


def test_a_ticket_buys_a_certificate_for_its_own_agent_whatever_the_request_says(enrolment_fixture, run):
    wish = x509.SubjectAlternativeName([x509.UniformResourceIdentifier("urn:lever:agent:manager:0")])
    request = x509.CertificateSigningRequestBuilder(x509.Name.from_rfc4514_string("CN=manager"))

    issued = run(
        enrolment_fixture.enrol(
            encode_pem(request.add_extension(wish, critical=False).sign(load_key(KEY), hashes.SHA256()))
        )
    )

    assert (issued.agent, issued.expires, issued.renew_at) == ("worker", NOW + TTL_SECONDS, NOW + TTL_SECONDS / 2)
    assert get_certificate_names(issued) == ["urn:lever:agent:worker:0"]
    assert enrolment_fixture.get_audit_trail() == [("worker", "enrol", "ok", None)]
    assert enrolment_fixture.secret not in repr(list(query_records(enrolment_fixture.db)))


def test_of_many_racing_for_one_ticket_one_wins(enrolment_fixture, run):
    async def race():
        return await asyncio.gather(*(enrolment_fixture.enrol(make_csr(generate_key())) for _ in range(5)))

    assert [type(response) for response in run(race())] == [IssuedCertificate] + [Refusal] * 4
    assert enrolment_fixture.get_audit_trail()[1:] == [("worker", "enrol", "refused", "bad_ticket")] * 4


def test_a_lost_response_can_be_asked_for_again_by_the_same_key_only(enrolment_fixture, run):
    run(enrolment_fixture.enrol())
    assert run(enrolment_fixture.enrol(make_csr(KEY))).agent == "worker"
    assert run(enrolment_fixture.enrol(make_csr(generate_key()))).reason is Reason.BAD_TICKET


BAD_REQUESTS = {
    "empty": "",
    "surrogate": "\ud800",
    "cut": CSR[:-60],
    "huge": CSR + "\n" * 10_000,
    "signature": encode_pem(x509.load_der_x509_csr(DER[:-1] + bytes([DER[-1] ^ 1]))),
    "curve": encode_pem(
        x509.CertificateSigningRequestBuilder(x509.Name([])).sign(
            ec.generate_private_key(ec.SECP384R1()), hashes.SHA256()
        )
    ),
}


@pytest.mark.parametrize("fault", BAD_REQUESTS)
def test_a_bad_request_neither_spends_the_ticket_nor_renews(enrolment_fixture, run, fault):
    assert run(enrolment_fixture.enrol(BAD_REQUESTS[fault])).reason is Reason.BAD_REQUEST
    assert run(enrolment_fixture.enrol()).agent == "worker"
    assert run(enrolment_fixture.renew(BAD_REQUESTS[fault])).reason is Reason.BAD_REQUEST


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.integers(0, len(CSR) - 1), st.sampled_from("AQgw/+09 -"))
def test_no_change_to_a_request_proves_another_key(position, character):
    key = verify_csr(CSR[:position] + character + CSR[position + 1 :])
    assert isinstance(key, Refusal) or key == load_key(KEY).public_key()


@pytest.mark.parametrize(
    "change", [{"secret": "guess\ud800"}, {"now": NOW + 10**6}, {"policy": Policy("shop", frozenset(), (), 60)}]
)
def test_an_unknown_expired_or_orphaned_ticket_enrols_nobody(enrolment_fixture, run, change):
    assert run(enrolment_fixture.enrol(**change)).reason is Reason.BAD_TICKET
    assert enrolment_fixture.agents.get_enrolment_times() == {}


@pytest.mark.parametrize("later", [NOW + 1000 * TTL_SECONDS, NOW - 1000 * TTL_SECONDS])
def test_an_enrolled_key_renews_however_far_the_clock_has_moved(enrolment_fixture, run, later):
    assert run(enrolment_fixture.renew()).reason is Reason.NOT_ENROLLED
    run(enrolment_fixture.enrol())
    assert run(enrolment_fixture.renew(now=later)).expires == later + TTL_SECONDS
    assert enrolment_fixture.agents.get_enrolment_times() == {"worker": later}


def test_a_revoked_key_stays_out_after_the_agent_is_let_back_in(enrolment_fixture, run):
    run(enrolment_fixture.enrol())
    enrolment_fixture.agents.revoke_agents(["worker"])
    assert run(enrolment_fixture.renew()).reason is Reason.REVOKED

    issued = run(
        enrolment_fixture.enrol(make_csr(generate_key()), enrolment_fixture.agents.issue_ticket("worker", NOW))
    )

    assert get_certificate_names(issued) == ["urn:lever:agent:worker:1"]
    assert run(enrolment_fixture.renew()).reason is Reason.REVOKED
    assert run(enrolment_fixture.enrol()).reason is Reason.BAD_TICKET


@pytest.mark.parametrize(("action", "reason"), [("enrol", Reason.BAD_TICKET), ("renew", Reason.REVOKED)])
def test_a_revocation_during_the_audit_commit_still_counts(enrolment_fixture, run, action, reason):
    async def overtaken():
        asyncio.get_running_loop().call_soon(enrolment_fixture.agents.revoke_agents, ["worker"])
        return await getattr(enrolment_fixture, action)()

    run(enrolment_fixture.enrol())
    assert run(overtaken()).reason is reason
    assert enrolment_fixture.get_audit_trail()[-1] == ("worker", action, "refused", reason)


def test_nothing_is_issued_unrecorded(enrolment_fixture, run):
    enrolment_fixture.db.execute("PRAGMA query_only = ON")
    assert run(enrolment_fixture.enrol(make_csr(generate_key()))).reason is Reason.UNAVAILABLE
    enrolment_fixture.db.execute("PRAGMA query_only = OFF")
    assert run(enrolment_fixture.enrol()).agent == "worker"
    enrolment_fixture.db.execute("PRAGMA query_only = ON")
    assert run(enrolment_fixture.renew()).reason is Reason.UNAVAILABLE


@pytest.mark.parametrize("later", [NOW + 60, NOW - 60])
def test_a_flood_of_unauthenticated_peers_fills_no_audit_and_hides_no_agent(enrolment_fixture, run, later):
    for _ in range(3 * MAX_AUDITED_REFUSALS):
        assert run(enrolment_fixture.enrol(secret="guess")).reason is Reason.BAD_TICKET
    assert len(enrolment_fixture.get_audit_trail()) == MAX_AUDITED_REFUSALS

    run(enrolment_fixture.enrol(""))
    run(enrolment_fixture.enrol())
    run(enrolment_fixture.enrol(secret="guess", now=later))

    assert [agent for agent, *_ in enrolment_fixture.get_audit_trail()[MAX_AUDITED_REFUSALS:]] == [
        "worker",
        "worker",
        None,
    ]
