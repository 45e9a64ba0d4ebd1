"""An agent's `jail` key."""

import sys

import pytest

from lever.config.schema import JailConfig, PublishedPort


def make_config(jail):
    return f"name: shop\nmanager:\n  jail: {jail}\n"


def test_an_agent_without_the_key_has_the_default_limits(instance):
    jail = instance.load("name: shop\n").agents["manager"].jail
    assert (jail.memory, jail.processes, jail.timeout) == (None, 4096, None)


def test_every_key_is_parsed(instance):
    config = instance.load("""
        name: shop
        workers:
          - name: analyst
            jail:
              read: [data]
              write: [/srv/cache]
              hide: ["*.pem"]
              show: [.env.test]
              unprotect: [.vscode]
              env: {CI: 1}
              publish: [3000, "8080:80"]
              memory: 1.5G
              processes: 100
              timeout: 2m
    """)
    assert config.agents["analyst"].jail == JailConfig(
        read=(instance.root / "data",),
        write=(instance.root / "/srv/cache",),
        hide=("*.pem",),
        show=(".env.test",),
        unprotect=(".vscode",),
        env={"CI": "1"},
        publish=(PublishedPort(3000, 3000), PublishedPort(8080, 80)),
        memory=1536 << 20,
        processes=100,
        timeout=120,
    )


@pytest.mark.parametrize("size", ["512M", "512m", "512MB", "512 MiB", "0.5G", "524288k"])
def test_size_units_are_powers_of_1024(instance, size):
    assert instance.load(make_config(f"{{memory: {size}}}")).agents["manager"].jail.memory == 512 << 20


def test_drop_in_files_add_to_lists_and_variables(instance):
    instance.write("lever.d/more.yaml", "manager: {jail: {publish: [1, 2], env: {B: b}, memory: 1024M}}")
    jail = instance.load(make_config("{publish: [1], env: {A: a}, memory: 1G}")).agents["manager"].jail
    assert ([port.host_port for port in jail.publish], jail.env, jail.memory) == ([1, 2], {"A": "a", "B": "b"}, 1 << 30)


@pytest.mark.parametrize(("first", "second"), [("{memory: 1G}", "{memory: 2G}"), ("{env: {A: a}}", "{env: {A: b}}")])
def test_conflicting_values_name_both_files(instance, first, second):
    instance.write("lever.d/more.yaml", f"manager: {{jail: {second}}}")
    error = instance.get_load_error(make_config(first))
    assert error.startswith("lever.d/more.yaml:1: ")
    assert "another value at lever.yaml:3" in error


@pytest.mark.parametrize(
    ("jail", "expected"),
    [
        ("{memroy: 1G}", "Did you mean `memory`?"),
        ("{memory: 512}", "such as 512M"),
        ("{memory: 1M}", "at least 64M"),
        ("{processes: 0}", "whole number from 16"),
        ("{timeout: soon}", "duration"),
        ("{publish: [70000]}", "from 1 to 65535"),
        ("{publish: ['0.0.0.0:80:80']}", "with no address"),
        ("{publish: [80, '80:81']}", "host port 80 twice"),
        ("{hide: [../x]}", "not relative to the workspace"),
        ("{show: [/etc/x]}", "not relative to the workspace"),
        ("{env: {KEY: {secret: key}}}", "needs plain text"),
        ("{read: [workspace/link]}", "is inside the workspace"),
    ],
)
def test_invalid_values_name_the_cause(instance, jail, expected):
    assert expected in instance.get_load_error(make_config(jail))


def test_a_sandbox_has_the_same_limits(instance):
    sandbox = instance.tool("command: [/bin/cat], sandbox: {memory: 1G, processes: 50}").sandbox
    assert (sandbox.memory, sandbox.processes) == (1 << 30, 50)


def make_writable_config(instance, path, sandbox):
    instance.write("servers/notes/server.py")
    tool = f"command: [python3, servers/notes/server.py, {instance.root}/shared/notes], sandbox: {sandbox}"
    return instance.with_server(tool) + f"manager: {{jail: {{write: ['{path}']}}}}\n"


@pytest.mark.parametrize("sandbox", ["true", "false"])
@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (".", "lever's state"),
        ("lever.yaml", "lever's config"),
        ("lever.d/more", "lever's config"),
        (".lever-state/homes", "lever's state"),
        (f"{sys.prefix}/lib", "lever's code"),
        ("servers", "the program of tool t"),
        ("servers/notes/modules", "the program of tool t"),
        ("link", "the program of tool t"),
        ("shared", "tool t"),
    ],
)
def test_a_writable_path_cannot_hold_what_the_host_executes(instance, path, expected, sandbox):
    instance.link("link", "servers")
    assert expected in instance.get_load_error(make_writable_config(instance, path, sandbox))


@pytest.mark.parametrize("path", ["output", "shared/notes"])
def test_a_writable_path_can_be_unrelated_or_the_data_of_a_sandboxed_tool(instance, path):
    config = instance.load(make_writable_config(instance, path, "true"))
    assert config.agents["manager"].jail.write == (instance.root / path,)
