import pytest

from lever.net.origin import LoopbackOriginPolicy

POLICY = LoopbackOriginPolicy(8444)
HOST = {b"host": b"127.0.0.1:8444"}
NAVIGATION = HOST | {b"sec-fetch-site": b"cross-site", b"sec-fetch-dest": b"document"}


@pytest.mark.parametrize(
    "headers",
    [
        HOST,
        {b"host": b"LOCALHOST:8444"},
        HOST | {b"origin": b"http://127.0.0.1:8444", b"sec-fetch-site": b"same-origin"},
    ],
)
def test_same_origin_and_non_browser_requests_are_accepted(headers):
    assert POLICY.find_violation(headers) is None


@pytest.mark.parametrize(
    ("headers", "header_name"),
    [
        ({}, "Host"),
        ({b"host": b"rebound.example:8444"}, "Host"),
        ({b"host": b"127.0.0.1:8445"}, "Host"),
        (HOST | {b"origin": b"null"}, "Origin"),
        (HOST | {b"origin": b"http://127.0.0.1:8445"}, "Origin"),
        (HOST | {b"sec-fetch-site": b"same-site"}, "Sec-Fetch-Site"),
        (NAVIGATION, "Sec-Fetch-Site"),
    ],
)
def test_violation_names_its_header(headers, header_name):
    assert f"the {header_name} header" in POLICY.find_violation(headers)


def test_allow_navigation_accepts_only_a_top_level_document():
    assert POLICY.find_violation(NAVIGATION, allow_navigation=True) is None
    assert POLICY.find_violation(NAVIGATION | {b"sec-fetch-dest": b"iframe"}, allow_navigation=True)
