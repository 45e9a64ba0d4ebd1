import os

import pytest

from lever.common.limits.config import MAX_SKILL_FILE_BYTES
from lever.config.loader import is_edited
from lever.config.schema import RoutingConfig

SKILL = "---\nname: refunds\ndescription: >\n  Give money back.\nlicense: MIT\n---\nLook first.\n\n---\nThen pay.\n"


def build_config(routing):
    tool = "{name: db, transport: captool, command: [cat], operations: [{name: read}]}"
    return f"name: shop\nbroker: {{tools: [{tool}]}}\nmanager:\n  routing: {routing}\nworkers: [{{name: analyst}}]\n"


def load_routing(instance, text):
    return instance.load(build_config(text)).agents["manager"].routing


@pytest.mark.parametrize("text", ["", "true", "{}"])
def test_routing_is_on_for_the_agent_that_names_it(instance, text):
    assert load_routing(instance, text).new_per_turn == 8
    assert instance.load().agents["analyst"].routing is None


@pytest.mark.parametrize("text", ["false", "{enabled: false, keep_turns: 1}"])
def test_routing_can_be_written_as_off(instance, text):
    assert load_routing(instance, text) is None


def test_every_setting_is_read(instance):
    text = "sensitivity: lean, new_per_turn: 3, keep_turns: 0, discover: false, fallback: always, always: db.read"
    expected = RoutingConfig("lean", 3, 0, False, "always", frozenset({"db.read"}), (("db", "db://a"),))
    assert load_routing(instance, f"{{{text}, pinned: [{{tool: db, uri: 'db://a'}}]}}") == expected


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("{always: [dbs]}", "Did you mean `db`"),
        ("{always: [db.write]}", "op `write`"),
        ("{always: ['db.*']}", "write `db`"),
        ("{always: [skills.none]}", "unknown skill `none`"),
        ("{always: [lever]}", "always exposed"),
        ("{static: [none]}", "unknown skill `none`"),
        ("{sensitivity: eager}", "cannot be `eager`"),
        ("{new_per_turn: 0}", "from 1 to"),
        ("{pinned: [{tool: no, uri: x}]}", "unknown tool `no`"),
        ("{pinned: ['db://a']}", "a tool and a URI"),
        ("{skills: missing}", "missing cannot be read"),
        ("{skills: workspace/skills}", "the workspace"),
    ],
)
def test_a_mistake_is_named_with_its_line(instance, text, expected_message):
    error = instance.get_load_error(build_config(text))
    assert error.startswith("lever.yaml:4: ")
    assert expected_message in error


def test_only_the_managed_file_overrides_and_stale_entries_are_ignored(instance):
    override = "routing: {manager: {keep_turns: 5, always: [gone]}, analyst: {enabled: true}, gone: {}}"
    instance.write("lever.d/_switches.yaml", override)
    actual = load_routing(instance, "{keep_turns: 1, new_per_turn: 3}")
    assert (actual.keep_turns, actual.new_per_turn) == (5, 3)
    assert instance.load().agents["analyst"].routing == RoutingConfig()

    instance.write("lever.d/mine.yaml", override)
    assert "`routing` belongs to an agent" in instance.get_load_error()


@pytest.mark.parametrize(
    ("name", "text"),
    [("SKILL.md", SKILL), ("skill.md", "\ufeff" + SKILL.replace("\n", "\r\n")), ("Skill.MD", f"\n{SKILL}")],
)
@pytest.mark.parametrize("directory", ["skills", "[skills/one]", "[skills, skills]"])
def test_a_skill_reads_the_same_however_it_was_saved(instance, name, text, directory):
    instance.write("skills/README.md")
    instance.write("skills/.git/HEAD")
    instance.write(f"skills/one/{name}").write_bytes(text.encode())

    [skill] = load_routing(instance, f"{{skills: {directory}, always: [skills.refunds]}}").skills

    assert (skill.name, skill.description, skill.static) == ("refunds", "Give money back.", False)
    assert skill.body == "Look first.\n\n---\nThen pay."


def test_a_skill_is_static_by_its_own_declaration_or_the_configs(instance):
    for name, extra in (("a", "static: true\n"), ("b", ""), ("c", "")):
        instance.write(f"skills/{name}/SKILL.md", f"---\ndescription: d\n{extra}---")
    skills = load_routing(instance, "{skills: skills, static: b}").skills
    assert {skill.name: skill.static for skill in skills} == {"a": True, "b": True, "c": False}


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("SKILL.md", "# Refunds", "no front matter"),
        ("SKILL.md", "---\nname: a\n", "has no closing"),
        ("SKILL.md", "---\nname: a\n---\n", "no `description`"),
        ("SKILL.md", "---\nname: a\ndescription: Use: now\n---\n", "SKILL.md:3: not valid YAML"),
        ("SKILL.md", "---\nname: a b\ndescription: d\n---\n", "not a valid name"),
        ("SKILL.md", SKILL, "two skills are named"),
        pytest.param("SKILL.md", "x" * (MAX_SKILL_FILE_BYTES + 1), "larger than", id="large"),
        ("SKILL.md.txt", SKILL, "has no SKILL.md"),
    ],
)
def test_a_broken_skill_is_named(instance, name, text, expected_message):
    instance.write("skills/good/SKILL.md", SKILL)
    instance.write(f"skills/bad/{name}", text)
    error = instance.get_load_error(build_config("{skills: skills}"))
    assert "skills/bad" in error
    assert expected_message in error


@pytest.mark.parametrize("link", ["skills", "skills/one", "skills/one/SKILL.md", "hard"])
def test_no_link_leads_from_a_skill_into_the_workspace(instance, link):
    other_value = instance.write("workspace/skills/one/SKILL.md", SKILL)
    if link == "hard":
        (instance.root / "skills/one").mkdir(parents=True)
        os.link(other_value, instance.root / "skills/one/SKILL.md")
    else:
        instance.link(link, instance.root / "workspace" / link)
    assert "which agents can read and write" in instance.get_load_error(build_config("{skills: skills}"))


@pytest.mark.parametrize("path", ["skills/one/SKILL.md", "skills/two/SKILL.md"])
def test_an_edited_or_new_skill_counts_for_reload(instance, path):
    instance.write("skills/one/SKILL.md", SKILL)
    before = instance.load(build_config("{skills: skills}"))
    assert not is_edited(before)

    instance.write(path, SKILL.replace("refunds", "returns"))

    assert is_edited(before)
    assert instance.load().agents["manager"] != before.agents["manager"]
