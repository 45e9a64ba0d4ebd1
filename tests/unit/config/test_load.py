import sys
import sysconfig
from pathlib import Path

import pytest

from lever.auth.policy.argument_rules import dump_argument_rules
from lever.common.errors import ConfigError
from lever.config import agents, broker_section
from lever.config.loader import TOP_KEYS
from lever.config.paths import find_config_path, get_state_directory
from lever.config.tools import env_and_headers, parser

PROJECT_ROOT = Path(__file__).parents[3]
SHOP_CONFIG = """\
name: shop
broker:
  tools:
    - {name: db, command: [lever-tool-db], operations: [read, {name: tables, params: [schema]}]}
workers:
  - name: analyst
"""


def test_the_example_loads_and_nothing_is_created(instance):
    config = instance.load((PROJECT_ROOT / "lever.yaml.example").read_text())

    assert config.tools["db"].command[0] == str(Path(sysconfig.get_path("scripts"), "lever-tool-db"))
    assert config.agents["manager"].directory == config.workspace == instance.root / "workspace"
    assert config.agents["analyst"].directory == config.workspace / "analyst"
    [grant] = config.policy.get_op_grants("analyst", "db", "read", delegator="manager")
    assert list(grant.where) == ["table"]
    assert list(instance.root.iterdir()) == [instance.path]


def test_the_reference_names_every_key():
    page = (PROJECT_ROOT / "docs/config.md").read_text()
    keys = {*TOP_KEYS, *broker_section.BROKER_KEYS, *parser.TOOL_KEYS, *parser.OPERATION_KEYS}
    keys |= {*broker_section.SERVICE_HOST_KEYS, *env_and_headers.CREDENTIAL_KEYS, *env_and_headers.OAUTH_KEYS}
    keys.remove("pin")  # accepted, and without effect
    assert [key for key in {*keys, *agents.WORKER_KEYS, *agents.DELEGATE_KEYS} if f"`{key}`" not in page] == []


def test_defaults(instance):
    config = instance.load(SHOP_CONFIG)
    listener, db = config.broker, config.tools["db"]
    assert (listener.url, listener.grant_ttl, listener.cert_ttl) == ("https://127.0.0.1:8443", 3600, 86400)
    assert (db.transport, db.cwd, db.timeout, db.coarse, db.backend) == ("captool", instance.root, 300, False, None)
    assert db.operations == {"read": (), "tables": ("schema",)}
    assert config.policy.grants == ()


@pytest.mark.parametrize(
    ("keys", "url"),
    [
        ("listen: 0.0.0.0", "https://127.0.0.1:8443"),
        ("listen: '::', jail_port: 9000", "https://[::1]:9000"),
        ("listen: 0.0.0.0, address: Broker.Example.com", "https://broker.example.com:8443"),
    ],
)
def test_tickets_name_an_address_that_can_be_dialled(instance, keys, url):
    assert instance.load(f"name: shop\nbroker: {{{keys}}}").broker.url == url


def test_arguments_keep_their_typed_text_and_env_stays_out_of_repr(instance):
    keys = "command: [absent, 010, 1.10, no, null, ''], env: {A: 1.0, B: True, KEY: hunter2}"
    config = instance.load(instance.with_tool(keys))
    assert config.tools["t"].command == ("absent", "010", "1.10", "no", "null", "")
    assert config.tools["t"].env == {"A": "1.0", "B": "True", "KEY": "hunter2"}
    assert "hunter2" not in repr(config)


def test_programs_are_found(instance):
    mine = instance.write("bin/mine", "#!/bin/sh\n", 0o755)

    def program(keys):
        return instance.load(instance.with_tool(keys)).tools["t"].command[0]

    assert program("command: [./bin/mine], cwd: elsewhere") == str(mine)
    assert program("command: [mine], env: {PATH: bin}") == str(mine)
    assert program("command: [python, tool.py]") == sys.executable


def test_rules_keep_their_types(instance):
    config = instance.load(SHOP_CONFIG + "    obtain: [{tool: db, op: '*', where: {a: [1, '1', no, true]}}]\n")
    [grant] = config.policy.grants
    assert (grant.holder, grant.ops, grant.source) == ("analyst", None, "lever.yaml:7")
    assert repr(dump_argument_rules(grant.where)) == repr({"a": [1, "1", "no", True]})


def test_moving_a_tool_does_not_change_it(instance):
    assert instance.load(SHOP_CONFIG).tools == instance.load("# moved\n" + SHOP_CONFIG).tools


def test_coarse_enables_ops_that_are_not_listed(instance):
    grant = "manager: {obtain: [{tool: t, op: other}]}"
    assert instance.load(instance.with_tool("command: [x], operations: [a], gate: coarse") + grant).tools["t"].coarse
    assert "not under the `operations`" in instance.get_load_error(
        instance.with_tool("command: [x], operations: [a]") + grant
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("jail_prot: 1", "unknown key `jail_prot` in `broker`\nDid you mean `jail_port`?"),
        ("LISTEN: x", "Did you mean `listen`?"),
        ("zzz: 1", "The keys are: listen,"),
        ("jail_port: 70000", "a whole number from 1 to 65535"),
        ("jail_port: ", "needs a value"),
        ("grant_ttl: soon", "such as 90s"),
        ("cert_ttl: 0.1", "a duration from 1s"),
        ("audit_keep: 99999d", "to 3650d"),
        ("listen: '0.0.0.0:1'", "the port goes in `jail_port`"),
        ("address: 'https://a'", "no scheme or port"),
        ("address: 0.0.0.0", "host name or IP address"),
        ("tools: {name: a}", "needs a list"),
        ("tools: [{name: Db}]", "not a valid name"),
        ("tools: [{name: lever}]", "reserved"),
        ("tools: [{name: a}]", "has no `command`"),
    ],
)
def test_a_bad_broker_setting_names_its_line(instance, keys, message):
    error = instance.get_load_error(f"name: shop\nbroker: {{{keys}}}")
    assert error.startswith("lever.yaml:2: ") and message in error


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("command: python x.py", "No shell splits it"),
        ("command: []", "a list of words"),
        ("command: [x, {agent}]", "in quotes"),
        ("command: [x], backend: '192.0.2.1:80'", "loopback"),
        ("command: [x], backend: 'localhost:8443'", "also used by `jail_port`"),
        ("command: [x], gate: corse", "Did you mean `coarse`?"),
        ("command: [x], operations: [a, a]", "repeated op"),
        ("command: [x], operations: ['*']", "not the name of one op"),
        ("command: [x], env: {A: [b]}", "a single value"),
        ("command: [x], env: {A: }", "needs a value"),
        ("command: [x], env: {A=b}", "NAME: value"),
        ("command: [x], allowed_values: {a: []}", "A rule is"),
    ],
)
def test_a_bad_tool_names_its_line(instance, keys, message):
    error = instance.get_load_error(instance.with_tool(keys))
    assert error.startswith("lever.yaml:4: ") and message in error


@pytest.mark.parametrize(
    ("grant", "message"),
    [
        ("obtain: [{tool: dbb, op: read}]", "Did you mean `db`?"),
        ("obtain: [{tool: lever, op: grants}]", "needs no grant"),
        ("obtain: [{tool: db}]", "has no `op`"),
        ("obtain: [{tool: db, op: raed}]", "Did you mean `read`?"),
        ("obtain: [{tool: db, op: []}]", "empty list"),
        ("obtain: [{tool: db, op: ['*', read]}]", "on its own"),
        ("obtain: [{tool: db, op: read, to: analyst}]", "under `delegate`"),
        ("obtain: [{tool: db, op: read, where: }]", "needs argument rules"),
        ("obtain: [{tool: db, op: read, where: {a: 1, A: 2}}]", "letter case"),
        ("delegate: [{tool: db, op: read}]", "has no `to`"),
        ("delegate: [{tool: db, op: read, to: []}]", "empty list"),
        ("delegate: [{tool: db, op: read, to: manager}]", "to itself"),
        ("delegate: [{tool: db, op: read, to: [analist]}]", "Did you mean `analyst`?"),
    ],
)
def test_a_bad_grant_names_its_line(instance, grant, message):
    error = instance.get_load_error(f"{SHOP_CONFIG}manager:\n  {grant}\n")
    assert error.startswith("lever.yaml:8: ") and message in error


def test_drop_ins_add_tools_and_grants_and_merge_workers(instance):
    instance.write("lever.d/a.yaml", "workers: [{name: analyst, dir: a, obtain: [{tool: mine, op: x}]}]")
    instance.write("lever.d/b.YML", "broker: {tools: [{name: mine, command: [x], backend: '[::1]:3201'}]}")
    instance.write("lever.d/empty.yaml")
    for ignored in (".#a.yaml", "a.yaml~", "notes.txt"):
        instance.write(f"lever.d/{ignored}", "[")

    config = instance.load(SHOP_CONFIG + "    obtain: [{tool: db, op: read}]\n")

    assert [grant.source for grant in config.policy.get_held_grants("analyst")] == ["lever.yaml:7", "lever.d/a.yaml:1"]
    assert config.agents["analyst"].directory == config.workspace / "a"
    assert config.tools["mine"].backend == "[::1]:3201"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("broker: {tools: [{name: db, command: [lever-tool-db]}]}", "repeated tool name `db`, first at lever.yaml:4"),
        ("tree: other", "cannot be set in lever.d"),
        ("broker: {listen: 0.0.0.0}", "cannot be set in lever.d"),
        ("workers: [{name: analyst, dir: b}]", "another `dir` at lever.yaml:7"),
        ("workers: [{name: b}, {name: b}]", "repeated worker name"),
        ("workers: [{name: manager}]", "cannot be named"),
    ],
)
def test_a_drop_in_cannot_override(instance, text, message):
    instance.write("lever.d/x.yaml", text)
    error = instance.get_load_error(SHOP_CONFIG + "    dir: a\n")
    assert error.startswith("lever.d/x.yaml:1: ") and message in error


def test_the_config_is_never_taken_from_a_parent(instance, monkeypatch):
    instance.write("lever.yaml", "[broken")
    monkeypatch.chdir(instance.root)
    assert find_config_path(None) == find_config_path(instance.root) == instance.path
    assert get_state_directory(find_config_path(None)) == instance.root / ".lever-state"

    monkeypatch.chdir(instance.write("workspace/x").parent)
    with pytest.raises(ConfigError, match="lever init"):
        find_config_path(None)
    assert get_state_directory(find_config_path(Path("../lever.yaml"))) == instance.root / ".lever-state"
