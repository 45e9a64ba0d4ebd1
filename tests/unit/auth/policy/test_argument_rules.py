import json
import math
import posixpath
import re
from urllib.parse import unquote, urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lever.auth.policy.argument_rules import check_argument_rules, dump_argument_rules, parse_argument_rules, parse_rule
from lever.auth.policy.glob_matcher import GlobMatcher
from lever.common.durations import parse_duration
from lever.common.errors import Reason
from lever.common.limits.capability import MAX_ARGUMENT_RULES, MAX_CHECKED_ITEMS, MAX_CHECKED_TEXT_CHARS, MAX_GLOB_CHARS

fast_settings = settings(derandomize=True, database=None, deadline=None, max_examples=150)

# A rule, values that pass it, and values that do not.
CASES = [
    ("orders", ["orders"], ["Orders", "orders\n", "orders\0", " orders", "order", ""]),
    (1, [1, 1.0], ["1", True, 1.5, 2]),
    (True, [True], [1, 1.0, "true", False]),
    ([0, "1"], [0, "1"], [False, "0", 1, ""]),
    (2**53, [2**53], [2**53 + 1, json.loads("9007199254740993.0")]),
    ({"min": 1, "max": 100}, [1, 100, 100.0, 1.5], [0, 101, math.nextafter(100, 101), "5", True, 10**400]),
    ({"min": 0}, [0, 1e300, 10**400], [-1, -1e-300, False]),
    ({"max": 2**53}, [2**53, -1e300], [2**53 + 1, json.loads("9007199254740993.0")]),
    ({"max": 0.1}, [0.1, 0], [0.11, 1]),
    (
        {"glob": "docs/*.md"},
        ["docs/a.md", "docs/é b.md", "docs/a%20b.md", "docs/100%.md"],
        ["docs/a/b.md", "docs/a.md\n", "Docs/a.md", "docs/a%2Fb.md", "docs/a\\b.md", "docs/a\0.md", "docs/aXmd"],
    ),
    (
        {"glob": "docs/**"},
        ["docs/a/b", "docs/.hidden", "docs/a%2Fb"],
        ["docs/../x", "docs/..", "docs/%2e%2E/x", "docs/.%252e/x", "docs/a%00", "docs/%" + "25" * 9 + "2e./x"],
    ),
    ({"glob": "*/*"}, ["a/b"], ["/etc", "a/", "./b", "%2e/b", "a/.", "a/b/c"]),
    ({"glob": "./src/*"}, ["./src/a"], ["src/a"]),
    ({"glob": "a/**/*.md"}, ["a/b.md", "a/b/c/d.md"], ["ab.md", "a/b.txt"]),
    ({"glob": "mine-*"}, ["mine-1"], ["mine-1..main"]),
    ({"glob": "v?[0]"}, ["v1[0]"], ["v10", "v/[0]"]),
    ({"glob": "my%20docs/*"}, ["my%20docs/a"], ["my docs/a", "my%20docs/a%2fb"]),
    (
        {"under": "/srv/docs/"},
        ["/srv/docs", "/srv/docs/a/b", "/srv//docs/./a", "/srv/docs/a..b", "/srv/docs/..."],
        [
            *("/srv/docs-old", "/srv", "srv/docs/a", "//srv/docs/a", "/SRV/docs/a", "/srv/%64ocs/a", ""),
            *("/srv/docs/..", "/srv/docs/a/../b", "/srv/docs/%2e%2e/x", "/srv/docs/%252e%252e%252fx"),
            *("/srv/docs/..\\x", "/srv/docs/..%5cx", "/srv/docs/..;/x", "/srv/docs/.. /x", "/srv/docs/..?"),
            *("/srv/docs/a\0", "/srv/docs/a\n", "/srv/docs/\udc80"),
        ],
    ),
    (
        {"host": ["Kelvin.example", "api.example:8443", "[::1]"]},
        [
            *("https://kelvin.example", "HTTP://KELVIN.example/a@b?c#d", "https://kelvin.example:443/"),
            *("https://api.example:8443/", "http://[::1]/"),
        ],
        [
            *("https://kelvin.example.evil.example", "https://a.kelvin.example", "https://kelvin.example."),
            *("https://kelvin.example@evil.example", "https://a@kelvin.example", "https://evil.example#kelvin.example"),
            *("https://kelvin.example\\@evil.example", "https://kelvin.example/a\\b", "https://kelvin.example/a b"),
            *("https://kelvin.example\n", " https://kelvin.example", "https://kelvin.example/\u00a0"),
            *("https://\u212aelvin.example", "https://%6belvin.example", "ftp://kelvin.example", "kelvin.example"),
            *("https://kelvin.example:22", "http://kelvin.example:443", "https://api.example", "https:kelvin.example"),
        ],
    ),
]


def get_refusal(rule, value):
    return check_argument_rules(parse_argument_rules({"a": rule}), {"a": value})


@pytest.mark.parametrize(("rule", "good", "bad"), CASES, ids=[str(case[0]) for case in CASES])
def test_rule_passes_only_what_it_names_alone_or_in_an_array(rule, good, bad):
    for value in [*good, good]:
        assert get_refusal(rule, value) is None, value
    for value in [*bad, None, [], [good], {}, {"a": good[0]}, math.nan, math.inf, -math.inf]:
        assert get_refusal(rule, value).reason is Reason.ARGUMENT_NOT_ALLOWED, value
        assert get_refusal(rule, [good[0], value]).reason is Reason.ARGUMENT_NOT_ALLOWED, value
    where = parse_argument_rules({"a": rule})
    assert parse_argument_rules(json.loads(json.dumps(dump_argument_rules(where)))) == where


@pytest.mark.parametrize("twin", ["Kinds", "KINDS", "\u212ainds", "kind\u017f", "k\u0131nds", "k\u0130nds"])
def test_ruled_argument_in_another_letter_case_is_refused(twin):
    where = parse_argument_rules({"kinds": "x"})
    assert check_argument_rules(where, {"kinds": "x", "other": "y"}) is None
    assert "required" in check_argument_rules(where, {twin: "x"}).error
    assert "letter case" in check_argument_rules(where, {"kinds": "x", twin: "y"}).error


def test_refusal_summarizes_allowed_values_without_a_host_path():
    assert get_refusal(["users", "orders"], "x").error == "a must be one of: orders, users"
    assert get_refusal(["1", 2, True], "x").error == 'a must be one of: "1", 2, true'
    assert get_refusal({"min": 1, "max": 5}, 9).error == "a must be a number, at least 1 and at most 5"
    assert get_refusal(list(range(500)), "x").error.endswith(" and 480 more")
    assert "/srv" not in get_refusal({"under": "/srv"}, "x").error + get_refusal({"glob": "/srv/*"}, "x").error


def test_argument_too_long_to_check_is_refused():
    assert get_refusal(1, [1] * MAX_CHECKED_ITEMS) is None
    assert "too long" in get_refusal(1, [1] * (MAX_CHECKED_ITEMS + 1)).error
    assert get_refusal({"glob": "*"}, "a" * MAX_CHECKED_TEXT_CHARS) is None
    assert "too long" in get_refusal({"glob": "*"}, ["a" * MAX_CHECKED_TEXT_CHARS, "a"]).error


def test_pattern_that_would_stall_a_backtracking_matcher_finishes():
    assert get_refusal({"glob": "*a" * 250 + "b"}, "a" * 20_000).reason is Reason.ARGUMENT_NOT_ALLOWED


@pytest.mark.parametrize(
    ("raw_value", "hint"),
    [
        ([], "map argument names"),
        ({1: "x"}, "argument's name"),
        ({"a\n": "x"}, "argument's name"),
        ({"a": 1, "A": 1}, "letter case"),
        ({"a": []}, "a: an empty list"),
        *(({"a": value}, "a value is") for value in (None, [[1]], [{"glob": "*"}], math.nan, math.inf, 10**30)),
        *(({"a": rule}, "not a rule") for rule in ({}, {"regex": "x"}, {"glob": "*", "max": 1})),
        *(({"a": {"max": bound}}, "are numbers") for bound in ("5", True, None, math.nan)),
        ({"a": {"min": 2, "max": 1}}, "swap"),
        *(({"a": {"glob": text}}, "one pattern") for text in ("", ["*"], "a" * (MAX_GLOB_CHARS + 1))),
        ({"a": {"glob": "../*"}}, "matches nothing"),
        *(({"a": {"under": path}}, "absolute") for path in ("docs", "/a/../b", 1)),
        *(({"a": {"host": host}}, "HOST:PORT") for host in ([], ["*.a.example"], "https://a", "a:99999", [1])),
        ({f"a{n}": 1 for n in range(MAX_ARGUMENT_RULES + 1)}, "at most"),
        ({"a": list(range(10_000))}, "fewer values"),
    ],
)
def test_bad_rule_is_an_error_that_gives_the_right_form(raw_value, hint):
    with pytest.raises(ValueError, match=hint):
        parse_argument_rules(raw_value)


def make_text_strategy(*fragments):
    return st.lists(st.sampled_from(fragments), max_size=7).map("".join)


def glob_to_regex(pattern):
    """The documented meaning, one component at a time."""
    *directories, last = pattern.split("/")

    def component(part):
        fragments = {"?": "[^/]", "*": "[^/]*"}
        return "[^/]+" if part == "*" else re.sub(r"\*+|\?", lambda matches: fragments.get(matches[0], ".*"), part)

    row = ["(.*/)?" if re.fullmatch(r"\*\*+", part) else component(part) + "/" for part in directories]
    return "".join(row) + component(last)


@fast_settings
@given(make_text_strategy("a", "b", "/", "*", "**", "**/", "?"))
def test_glob_agrees_with_a_regular_expression_on_every_short_text(pattern):
    matcher, regex, texts = GlobMatcher(pattern), re.compile(glob_to_regex(pattern)), [""]
    for _ in range(6):
        assert [text for text in texts if matcher.matches(text)] == list(filter(regex.fullmatch, texts))
        texts = [text + char for text in texts for char in "ab/"]


@fast_settings
@given(make_text_strategy("/", ".", "..", "/..", "%2e", "%252e", "%2f", "a", "\\"))
def test_path_that_passes_under_resolves_inside_however_often_it_is_decoded(tail):
    path = "/srv/a/" + tail
    interpretations = [path, unquote(path), unquote(unquote(path))]
    inside = all((posixpath.normpath(text.replace("\\", "/")) + "/").startswith("/srv/a/") for text in interpretations)
    assert inside or not parse_rule({"under": "/srv/a"}).matches(path)


@fast_settings
@given(make_text_strategy("a.example", "b", "@", ":", "443", "/", "#", "?", ".", "\t"))
def test_url_that_passes_host_leads_there_for_another_parser(tail):
    url = "https://a.example" + tail
    assert not parse_rule({"host": "a.example"}).matches(url) or urlsplit(url).netloc in ("a.example", "a.example:443")


@pytest.mark.parametrize(
    ("raw_value", "seconds"), [("90s", 90), ("15m", 900), ("1.5H", 5400), ("7d", 604800), ("30", 30), (0.5, 0.5)]
)
def test_duration_is_read_in_seconds(raw_value, seconds):
    assert parse_duration(raw_value) == seconds


def test_duration_that_is_not_a_length_of_time_is_an_error():
    for raw_value in ["", "0s", "-1h", "1w", "inf", "1e3", 0, -1, True, None, math.nan, math.inf, 10**400]:
        with pytest.raises(ValueError, match="such as 90s"):
            parse_duration(raw_value)
