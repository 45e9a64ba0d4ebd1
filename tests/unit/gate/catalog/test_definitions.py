import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lever.gate.catalog.definitions import canonicalize_definition, diff_definitions

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@given(JSON)
def test_order_whitespace_and_escapes_do_not_count(value):
    entry = canonicalize_definition(json.dumps(value, indent=3, sort_keys=True).encode())
    assert entry == canonicalize_definition(json.dumps(value, ensure_ascii=False).encode())
    assert json.loads(entry.text) == value


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (b"[0.10000000000000000001]", b"[0.1]"),
        (b"[1]", b'["1"]'),
        (b"[1,2]", b"[2,1]"),
        (b'{"a":"evil","a":"good"}', b'{"a":"good"}'),
        (b"[" * 5000 + b"1" + b"]" * 5000, b"[" * 5000 + b"2" + b"]" * 5000),
    ],
    ids=["digits", "type", "order of items", "repeated key", "deep"],
)
def test_everything_else_counts_and_shows(one, other):
    assert canonicalize_definition(one).digest != canonicalize_definition(other).digest
    assert "-" in {
        line[0] for line in diff_definitions(canonicalize_definition(one).text, canonicalize_definition(other).text)
    }


def test_a_diff_has_a_line_for_each_line_and_nothing_invisible():
    old, new = (
        canonicalize_definition(json.dumps(text).encode()).text
        for text in ("a\nb", "a\nb\x1b\u200b\U000e0041\ufe0f\\n")
    )
    assert diff_definitions(old, new) == [r' "a\n', '-b"', r'+b\u001b\u200b\U000e0041\ufe0f\\n"']
