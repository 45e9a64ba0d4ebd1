import os

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lever.common.errors import ConfigError
from lever.common.limits.config import MAX_CONFIG_FILE_BYTES
from lever.config import yaml_parser

DETERMINISTIC_SETTINGS = settings(
    max_examples=100, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)


@pytest.fixture(autouse=True, params=["libyaml", "python"])
def parser(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(yaml_parser, "_LOADER", yaml.SafeLoader)


def read_yaml(instance, text):
    return yaml_parser.read_document(instance.write("x.yaml", text), "x.yaml").to_json_value()


def test_only_json_numbers_and_true_and_false_have_types(instance):
    arguments = ["no", "on", "Yes", "010", "0x1F", "1:30", "1_000", "2024-01-01", ".inf"]
    assert read_yaml(instance, "".join(f"- {argument}\n" for argument in arguments)) == arguments
    typed = read_yaml(instance, "[1, -2, 1.5, 1e3, true, False, null, '1', \"true\", !!str 2]")
    assert repr(typed) == repr([1, -2, 1.5, 1000.0, True, False, None, "1", "true", "2"])


def test_merge_keys_prefer_own_keys_then_earlier_mappings(instance):
    matches = read_yaml(instance, "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 3, <<: [*a, *b]}\nd: *a\n")
    assert matches["c"] == {"x": 3, "y": 1, "z": 2}
    assert matches["d"] == matches["a"]


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "  \n\n"),
        lambda text: f"---\n{text}---\n",
        str.rstrip,
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(instance, respell):
    assert read_yaml(instance, respell("a: b\nc:\n  - é\n")) == {"a": "b", "c": ["é"]}


BILLION_LAUGHS_YAML = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))
ALIAS_CHAIN_YAML = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40))
ERROR_CASES = {
    "repeated": ("name: a\ntree: b\nname: c\n", "lever.yaml:3: repeated key `name`, first at lever.yaml:1"),
    "tab": ("name: a\nbroker:\n\tjail_port: 1\n", "Use spaces, not tabs"),
    "no-break space": ("name:\xa0a\ntree: b\n", "U+00A0"),
    "fence": ("```yaml\nname: a\n```\n", "Markdown fence"),
    "star": ("name: a\nop: *\n", 'op: "*"'),
    "bracket": ("name: [a\ntree: b\n", "from line 1"),
    "two documents": ("name: a\n---\nname: b\n", "lever.yaml:3: a second YAML document"),
    "tag": ("name: !!python/name:os.getcwd a\n", "tags are not supported"),
    "control": ("# é\nname: a\x07\n", "lever.yaml:2: YAML does not allow the character U+0007"),
    "nul": ('name: "a\\0"\n', "NUL"),
    "escape": ('"\\e[2J": 1\n', "unknown key `\\x1b[2J`"),
    "list key": ("[a]: b\n", "a key is a list or mapping"),
    "cycle": ("name: &a [*a]\n", "no complete anchor"),
    "merge": ("<<: 3\n", "`<<` needs `key: value` pairs"),
    "deep": ("[" * 40 + "]" * 40, "nested more than"),
    "deep enough for libyaml's own limit": ("[" * 100_000, "nest"),
    "deep by alias": (ALIAS_CHAIN_YAML, "nested more than"),
    "many by alias": (BILLION_LAUGHS_YAML, "too large once its aliases"),
    "long by alias": (f"a: &a {'x' * 20_000}\nb: [{'*a, ' * 1000}]", "too large once its aliases"),
    "large": ("#" * (MAX_CONFIG_FILE_BYTES + 1), "larger than 4 MiB"),
    "list": ("- a\n", "the file needs `key: value` pairs"),
    "empty": ("# nothing\n", "lever.yaml:1: the config has no `name`"),
}


@pytest.mark.parametrize(("text", "message"), ERROR_CASES.values(), ids=ERROR_CASES)
def test_a_bad_file_is_refused_with_its_cause(instance, text, message):
    assert message in instance.get_load_error(text)


def test_a_syntax_error_does_not_quote_the_line(instance):
    assert "hunter2" not in instance.get_load_error("name: a\nKEY: hunter2: x\n")


def test_other_encodings_are_named(instance):
    instance.path.write_bytes("name: shop\n".encode("utf-16"))
    assert "lever.yaml:1: not UTF-8" in instance.get_load_error()


def test_a_missing_file_or_a_pipe_is_refused_at_once(instance):
    assert "cannot be read" in instance.get_load_error()
    os.mkfifo(instance.path)
    assert "not a regular file" in instance.get_load_error()


@pytest.mark.slow
@DETERMINISTIC_SETTINGS
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.text("ab :#'\n-é", max_size=6),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("abc", min_size=1), inner, max_size=3),
        max_leaves=8,
    )
)
def test_what_a_yaml_writer_wrote_is_read_back(instance, data):
    instance.path.write_text(yaml.safe_dump(data))
    assert yaml_parser.read_document(instance.path, "x").to_json_value() == data


YAML_FRAGMENTS = [
    "name: a\n",
    "broker:",
    "tools:",
    "workers:",
    "manager:",
    "obtain:",
    "tree: ",
    "&a ",
    "*a",
    "<<: ",
    "? ",
]


@DETERMINISTIC_SETTINGS
@given(st.lists(st.sampled_from([*YAML_FRAGMENTS, "- ", "\n", "  ", *"[]{},:'\"!|%~a1"]), max_size=14))
def test_any_text_loads_or_names_a_line(instance, parts):
    try:
        assert instance.load("".join(parts)).name
    except ConfigError as error:
        assert error.message.startswith("lever.yaml:")
