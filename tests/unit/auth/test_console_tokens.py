from lever.auth.console_tokens import TOKEN_PATTERN, ConsoleTokenStore


def make_store():
    return ConsoleTokenStore(ttl_seconds=10, max_per_role=2)


def test_token_is_redeemed_once():
    store = make_store()
    token = store.issue_token("viewer", now=0)
    assert store.redeem_token(token, now=9).role == "viewer"
    assert store.redeem_token(token, now=9) is None


def test_token_expires_after_its_ttl():
    store = make_store()
    assert store.redeem_token(store.issue_token("owner", now=0), now=10) is None


def test_limit_evicts_only_the_oldest_token_of_the_same_role():
    store = make_store()
    tokens = [store.issue_token(role, now=0) for role in ("owner", "viewer", "viewer", "viewer")]
    assert [store.redeem_token(token, now=0) is not None for token in tokens] == [True, False, True, True]


def test_issued_token_matches_the_pattern():
    assert TOKEN_PATTERN.fullmatch(make_store().issue_token("owner", now=0))
