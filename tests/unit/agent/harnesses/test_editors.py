import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lever.agent.harnesses import toml_editor
from lever.common import dotenv, jsonc

NAMES = st.sampled_from(["a", "b", "c", '//"', "/*,}"])
VALUES = st.recursive(
    st.none() | st.integers(0, 2) | NAMES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner),
    max_leaves=6,
)
OBJECTS = st.dictionaries(NAMES, VALUES)
SEPARATORS = ["", "", " ", "\n  ", "\r\n", ' // a ", ] note\n', "/* } , */"]


def serialize_randomly(value, random):
    def pick_separator():
        return random.choice(SEPARATORS)

    if isinstance(value, dict):
        delimiters, items = (
            "{}",
            [
                f"{json.dumps(key)}{pick_separator()}:{pick_separator()}{serialize_randomly(item, random)}"
                for key, item in value.items()
            ],
        )
    elif isinstance(value, list):
        delimiters, items = "[]", [serialize_randomly(item, random) for item in value]
    else:
        return json.dumps(value)
    tail = "," if items and random.random() < 0.3 else ""
    return (
        delimiters[0]
        + ",".join(pick_separator() + item + pick_separator() for item in items)
        + tail
        + pick_separator()
        + delimiters[1]
    )


def apply_change(syntax, text, change):
    new = syntax.loads(text)
    change(new)
    return syntax.rewrite_text(text, syntax.loads(text), new)


@pytest.mark.slow
@settings(max_examples=200)
@given(OBJECTS, OBJECTS, st.randoms(use_true_random=True))
def test_any_json_becomes_any_other_whatever_its_layout(old, new, random):
    text = serialize_randomly(old, random)
    assert jsonc.loads(text) == old
    assert jsonc.loads(jsonc.rewrite_text(text, old, new)) == new
    assert json.loads(jsonc.rewrite_text(json.dumps(old, indent=2), old, new)) == new


@pytest.mark.parametrize("text", ["{,}", '{"a": [,]}', '{"a": 1,,}', "{} /* open", '{"a": "open', '{"a" 1}'])
def test_broken_json_is_not_guessed_at(text):
    with pytest.raises(ValueError):
        jsonc.loads(text)


def test_json_keeps_its_comments_indents_and_commas():
    text = '// top\n{\n\t"mcp": {\n\t\t"old": 1,\n\t\t"own": 1.50, // mine\n\t},\n\t"list": ["a"] /* end */\n}\n'

    def change(values):
        values["mcp"] = {"own": 1.5, "new": {"x": 1}}
        values["list"].append("b")

    assert apply_change(jsonc, text, change) == (
        '// top\n{\n\t"mcp": {\n\t\t"own": 1.50, // mine\n\t\t"new": {\n\t\t\t"x": 1\n\t\t},\n\t},\n'
        '\t"list": ["a", "b"] /* end */\n}\n'
    )


@pytest.mark.parametrize(
    "text",
    [
        '[servers.own] # mine\nurl = "x"\n\n[servers.old]\nurl = "y"\n',
        'servers = { own = { url = "x" }, old = { url = "y" } } # mine\n',
        'servers.own.url = "x" # mine\nservers.old.url = "y"\nlast = 1',
        '[servers.own]\nurl = "x"\n[between] # mine\n[servers.old]\nurl = "y"\n',
        '[servers.old]\nurl = "y"\n\n# mine\n[servers.own]\nurl = "x"\n',
        '[servers.own]\nurl = "x"\n[servers.old]\nurl = "y"\n\n# mine\n[other]\n',
    ],
)
def test_toml_is_changed_in_each_of_its_layouts(text):
    new = toml_editor.loads(text) | {"top": "t", "servers": {"own": {"url": "x"}, "new": {"url": "z"}}}
    raw_value = toml_editor.rewrite_text(text, toml_editor.loads(text), new)
    assert toml_editor.loads(raw_value) == new
    assert "# mine" in raw_value


def test_a_dotenv_keeps_what_is_not_changed():
    user_text = '# GONE=0\r\nexport TEXT="one\r\nGONE=1"\r\n'
    raw_value = apply_change(
        dotenv, user_text + "GONE=2\r\nURL = a # why", lambda env: (env.pop("GONE"), env.update(URL="b", NEW="c"))
    )
    assert raw_value == user_text + "URL = b # why\r\nNEW=c\r\n"
