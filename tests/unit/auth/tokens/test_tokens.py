import base64
import hmac
import json
import math
import string
from dataclasses import replace

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given, settings
from hypothesis import strategies as st

from lever.auth.policy.argument_rules import get_json_size, parse_argument_rules
from lever.auth.policy.authorize import RevocationState
from lever.auth.policy.grants import Grant, Policy
from lever.auth.tokens.claims import BAD_TOKEN, check_claims
from lever.auth.tokens.jwt import TokenSigner, TokenVerifier
from lever.auth.tokens.mint import mint_claims, narrow_claims
from lever.common.errors import Reason
from lever.common.limits.capability import MAX_CLAIMS_BYTES, MAX_TOKEN_BYTES, MAX_VERIFIED_TOKEN_BYTES

KEY = bytes(range(32))
SIGNER = TokenSigner(KEY)


def make_claims(grant_rules=None, op="read", **request):
    grant = Grant(
        "ann", "db", None, parse_argument_rules(grant_rules or {"table": ["orders", "users"]}), (), "lever.yaml:1"
    )
    policy = Policy("shop", frozenset({"ann"}), (grant,), 60)
    return mint_claims(
        policy, RevocationState({}, frozenset(), frozenset()), "ann", "db", op, token_id="t1", now=1000, **request
    )


def verify_token(token):
    return TokenVerifier(SIGNER.public_key).verify(token)


def encode_base64url(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def build_raw_token(algorithm, payload, sign):
    signed = ".".join(encode_base64url(json.dumps(part).encode()) for part in ({"alg": algorithm}, payload))
    return f"{signed}.{encode_base64url(sign(signed.encode()))}"


def test_token_is_a_standard_jwt_that_carries_its_claims_and_leaves_expiry_to_the_caller():
    claims = make_claims(rules=parse_argument_rules({"limit": {"max": 5}}))
    token = SIGNER.sign(claims)
    assert verify_token(token) == claims
    key = jwt.PyJWK({"kty": "OKP", "crv": "Ed25519", "x": encode_base64url(SIGNER.public_key)})
    payload = jwt.decode(token, key, ["EdDSA"], issuer="shop", options={"verify_exp": False})
    assert (payload["sub"], payload["jti"], payload["exp"]) == ("ann", "t1", 1060)


def test_forged_token_is_refused_even_once_the_real_one_is_cached():
    claims, verifier = make_claims(), TokenVerifier(SIGNER.public_key)
    token = SIGNER.sign(claims)
    assert verifier.verify(token) == claims
    real_signature = Ed25519PrivateKey.from_private_bytes(KEY).sign
    assert verifier.verify(build_raw_token("EdDSA", claims.to_json(), real_signature)) == claims
    header, payload, signature = token.split(".")
    wider = encode_base64url(json.dumps({**claims.to_json(), "any_of": [{}]}).encode())
    other_headers = [b'{"alg":"none"}', b'{"alg":"HS256"}', b'{"alg":[]}', b'{"alg":"EdDSA","crit":1}', b"[" * 5000]
    forgeries = [
        f"{header}.{wider}.{signature}",
        f"{header}.{payload}.",
        *(f"{encode_base64url(other)}.{payload}.{signature}" for other in other_headers),
        *(token[:-1] + char for char in string.ascii_letters + string.digits if char != token[-1]),
        *(token + tail for tail in ("\n", "==", ".", "\udc80")),
        TokenSigner(bytes(32)).sign(claims),
        build_raw_token("HS512", claims.to_json(), lambda data: hmac.digest(SIGNER.public_key, data, "sha512")),
        build_raw_token("none", claims.to_json(), real_signature),
        build_raw_token("EdDSA", {**claims.to_json(), "unknown": 1}, real_signature),
        SIGNER.sign(replace(claims, op="a" * MAX_TOKEN_BYTES)),
        "",
    ]
    for forgery in forgeries:
        assert verifier.verify(forgery) == BAD_TOKEN


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, 10_000), st.characters())
def test_changing_any_character_invalidates_a_token(index, char):
    token = SIGNER.sign(make_claims())
    index %= len(token)
    expected = make_claims() if token[index] == char else BAD_TOKEN
    assert verify_token(token[:index] + char + token[index + 1 :]) == expected


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"instance": "other"}, Reason.BAD_TOKEN),
        ({"agent": "bob"}, Reason.WRONG_AGENT),
        ({"tool": "mail"}, Reason.BAD_TOKEN),
        ({"op": "write"}, Reason.BAD_TOKEN),
        ({"now": 1060}, Reason.EXPIRED),
        ({"arguments": {"table": "keys"}}, Reason.ARGUMENT_NOT_ALLOWED),
    ],
)
def test_token_serves_only_the_call_that_it_names(change, reason):
    call = {
        "instance": "shop",
        "agent": "ann",
        "tool": "db",
        "op": "read",
        "arguments": {"table": "users"},
        "now": 1059,
    }
    assert check_claims(make_claims(), **call) is None
    assert check_claims(make_claims(), **call | change).reason is reason


def test_claims_with_no_grant_behind_them_admit_nothing():
    assert replace(make_claims(), any_of=()).check_arguments({"table": "users"}).reason is Reason.ARGUMENT_NOT_ALLOWED


def test_ttl_only_shortens():
    assert [make_claims(ttl_seconds=ttl).expires for ttl in (5, 61, math.inf, 10**400)] == [1005, 1060, 1060, 1060]
    assert narrow_claims(make_claims(ttl_seconds=5), token_id="t2", now=1001, ttl_seconds=60).expires == 1005
    assert {make_claims(ttl_seconds=ttl).reason for ttl in (0, -1, math.nan)} == {Reason.BAD_REQUEST}


def test_token_names_one_op_and_one_ancestor():
    assert make_claims(op="*").reason is Reason.BAD_REQUEST
    copy = narrow_claims(make_claims(), token_id="t2", now=1000)
    assert copy.parent == "t1"
    assert narrow_claims(copy, token_id="t3", now=1000).reason is Reason.BAD_REQUEST


def test_hundreds_of_values_fit_in_a_token_and_too_many_are_refused():
    rules = {"repo": [f"some-organisation/repository-number-{n}" for n in range(700)]}
    assert verify_token(SIGNER.sign(make_claims(rules))).check_arguments({"repo": rules["repo"][-1]}) is None
    assert make_claims(rules, rules=parse_argument_rules(rules)).reason is Reason.TOO_LARGE


def test_largest_token_that_is_minted_verifies():
    op = "a" * (MAX_CLAIMS_BYTES - get_json_size(make_claims(op="").to_json()))
    assert verify_token(SIGNER.sign(make_claims(op=op))).op == op
    assert make_claims(op=op + "a").reason is Reason.TOO_LARGE


def test_verifier_forgets_a_token_that_has_expired():
    verifier, first = TokenVerifier(SIGNER.public_key), SIGNER.sign(make_claims())
    cached = verifier.verify(first)
    verifier.verify(SIGNER.sign(make_claims(op="second")), cached.expires - 1)
    assert verifier.verify(first) is cached
    verifier.verify(SIGNER.sign(make_claims(op="third")), cached.expires + 1)
    assert verifier.verify(first) is not cached


def test_verifier_remembers_recent_tokens_and_forgets_old_ones():
    verifier, first = TokenVerifier(SIGNER.public_key), SIGNER.sign(make_claims())
    cached = verifier.verify(first)
    assert verifier.verify(first) is cached
    for n in range(MAX_VERIFIED_TOKEN_BYTES // 40_000):
        verifier.verify(SIGNER.sign(make_claims(op=f"{n:>30000}")))
    assert verifier.verify(first) is not cached
    assert verifier.verify(first) == cached
