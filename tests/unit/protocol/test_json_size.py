import json

from hypothesis import given
from hypothesis import strategies as st

from lever.common.limits.net import MAX_MESSAGE_VALUES
from lever.protocol.json_size import count_values

TEXT = st.text('\\",[{a', max_size=6)
JSON = st.recursive(TEXT | st.none(), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=12)


def count_decoded_values(item):
    if isinstance(item, list | dict):
        return 1 + (sum(map(count_decoded_values, item.values() if isinstance(item, dict) else item)) or 1)
    return 1


@given(JSON)
def test_values_are_counted_whatever_the_strings_hold(item):
    assert count_values(json.dumps(item).encode()) == count_decoded_values(item)


def test_a_long_text_of_commas_and_quotes_is_one_value():
    assert count_values(json.dumps('",' * 3 * MAX_MESSAGE_VALUES).encode()) == 1


def test_too_many_strings_are_past_the_limit():
    assert count_values(b"[%b0]" % (b'",",' * 3 * MAX_MESSAGE_VALUES)) > MAX_MESSAGE_VALUES
