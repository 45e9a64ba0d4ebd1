import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lever.auth.pki.certificate_authority import CertificateAuthority
from lever.auth.pki.ticket import Ticket
from lever.common.errors import LeverError

TICKET = Ticket("worker", "https://127.0.0.1:8443", CertificateAuthority.create("shop", 1_800_000_000).cert_pem, "hush")


def dump_modified_ticket(**fields):
    return json.dumps(json.loads(TICKET.dump()) | fields).encode()


@pytest.mark.parametrize("data", [TICKET.dump(), b"\xef\xbb\xbf\r\n" + TICKET.dump().replace(b"\n", b"\r\n")])
def test_a_ticket_reads_back_however_it_was_saved(data):
    assert Ticket.load(data) == TICKET


def test_the_secret_stays_out_of_repr():
    assert "hush" not in repr(TICKET)


INVALID_TICKETS = {
    "not JSON": [b"", TICKET.dump()[:-9], b"[" * 10_000],
    "not UTF-8": [TICKET.dump().decode().encode("utf-16")],
    "bytes": [TICKET.dump() + b" " * 20_000],
    "not an object with": [b"[]", dump_modified_ticket(secret=None)],
    "agent's name": [dump_modified_ticket(agent="../x"), dump_modified_ticket(agent="worker\n")],
    "https URL": [
        dump_modified_ticket(broker=url) for url in ["http://h", "https://", "https://h:x", "https://[", "https://h\n"]
    ],
    "PEM certificate": [dump_modified_ticket(ca=text) for text in ["", "é", TICKET.ca[:200]]],
}


@pytest.mark.parametrize("expected_message", INVALID_TICKETS)
def test_a_bad_ticket_is_refused_with_its_cause(expected_message):
    for data in INVALID_TICKETS[expected_message]:
        with pytest.raises(LeverError, match=expected_message) as caught:
            Ticket.load(data)
        assert "hush" not in str(caught.value)


@settings(derandomize=True, deadline=None, database=None)
@given(st.binary() | st.builds(dump_modified_ticket, ca=st.text(), broker=st.text().map("https://".__add__)))
def test_noise_is_never_a_ticket(data):
    with pytest.raises(LeverError):
        Ticket.load(data)
