import json
import os
import sys
from pathlib import Path

import pytest

import lever
from lever.common.files import open_directory_no_follow

INSIDE_WORKSPACE_MESSAGE = "which agents can read and write"
# Each is refused with DIR as the workspace, and loads with DIR as a directory beside it.
COMMANDS = [
    ["DIR/tool"],
    ["./DIR/tool"],
    ["ROOT/DIR/tool"],
    ["python", "DIR/tool.py"],
    ["python", "absent/../DIR/tool.py"],
    ["python", "DIR/sub/../../tool.py"],
    ["python", "-m", "DIR.tool"],
    ["python", "-um", "DIR"],
    ["python", "-mDIR.tool"],
    ["uvicorn", "DIR.tool:app"],
    ["env", "A=1", "python", "DIR/tool.py"],
    ["env", "PYTHONPATH=lib:DIR", "python", "tool.py"],
    ["env", "PYTHONPATH=..", "python", "-m", "NAME.DIR.tool"],
    ["env", "-C", "..", "python", "NAME/DIR/tool.py"],
    ["env", "--chdir=..", "python", "NAME/DIR/tool.py"],
    ["env", "-CDIR", "python", "tool.py"],
    ["env", "-S", "python -m DIR.tool"],
    ["uv", "run", "DIR/tool.py"],
    ["uv", "run", "--project", "DIR", "tool"],
    ["uv", "run", "--with", "pkg @ file://ROOT/DIR/pkg", "tool"],
    ["sh", "-c", "cd DIR&&python tool.py"],
    ["sh", "-ec", 'exec python "$PWD/DIR/my tool.py"'],
    ["node", "--import=./DIR/hook.js", "tool.js"],
    ["java", "-cp", "lib:DIR", "Tool"],
    ["tool", "@DIR/arguments"],
    ["tool", "--tree", "DIR"],
    ["tool", "~/DIR/key"],
    ["lever-tool-db", "--db", "DIR/shop.db"],
    ["lever-tool-db", "-db=DIR/shop.db"],
    ["lever-tool-db", "--db", "file:DIR%2Fshop.db?mode=ro"],
    ["lever-tool-github", "--tree", "workspace", "-state", "DIR"],
    ["lever-tool-github", "--tree=workspace", "--app-key", "DIR/key.pem"],
    ["env", "lever-tool-github", "--tree", "workspace", "--token-file=DIR/token"],
]
OTHER_KEYS = [
    "cwd: DIR",
    "cwd: DIR/sub",
    "env: {PYTHONPATH: 'lib:DIR'}",
    "env: {PATH: '/usr/bin:ROOT/DIR/bin'}",
    "env: {NODE_OPTIONS: '--no-warnings --require DIR'}",
    "env: {LD_PRELOAD: 'a.so DIR/b.so'}",
    "env: {KEY_FILE: DIR/key}",
]


@pytest.mark.parametrize("created_paths", [True, False], ids=["tree exists", "no tree yet"])
@pytest.mark.parametrize(
    "keys", [f"command: {json.dumps(words)}" for words in COMMANDS] + [f"command: [x], {key}" for key in OTHER_KEYS]
)
def test_a_tool_may_not_name_anything_inside_the_workspace(instance, monkeypatch, keys, created_paths):
    monkeypatch.setenv("HOME", str(instance.root))
    if created_paths:
        instance.write("workspace/sub/file")
    text = instance.with_tool(keys.replace("ROOT", str(instance.root)).replace("NAME", instance.root.name))
    assert instance.load(text.replace("DIR", "workspace2")).tools

    error = instance.get_load_error(text.replace("DIR", "workspace"))

    assert error.startswith("lever.yaml:4: tool t:") and INSIDE_WORKSPACE_MESSAGE in error


@pytest.mark.parametrize(
    "words",
    [
        ["lever-tool-db", "--db", "workspace.db", "--tables", "users,workspace"],
        ["lever-tool-db", "--db", "workspace/../shop.db"],
        ["lever-tool-github", "--tree", "workspace", "--repos", "workspace/shop", "--branch-prefix=workspace/"],
        ["tool", "--about", "It's not in the workspace", "https://example.com/workspace/x"],
        ["tool", "a/" * 20_000, "x" * 20_000, "loop/x"],
    ],
)
def test_what_only_looks_like_the_workspace_is_allowed(instance, words):
    instance.link("loop", "loop")
    assert instance.load(instance.with_tool(f"command: {json.dumps(words)}")).tools["t"].command[1:] == tuple(words[1:])


@pytest.mark.parametrize(
    ("word", "link", "target"),
    [
        ("tool.py", "tool.py", "workspace/not-yet.py"),
        ("data/shop.db", "data", "workspace"),
        ("deep/../shop.db", "deep", "workspace/sub"),
        ("-mtool", "tool.py", "workspace/tool.py"),
        ("server", "node_modules/.bin/server", "../../workspace/server"),
        ("server", "bin/server", "../workspace/server"),
    ],
)
def test_a_link_into_the_workspace_is_refused(instance, word, link, target):
    text = instance.with_tool(f"command: [runner, {word}], env: {{PATH: bin}}")
    instance.link(link, target.replace("workspace", "safe"))
    assert instance.load(text).tools
    instance.link(link, target)
    assert INSIDE_WORKSPACE_MESSAGE in instance.get_load_error(text)


def test_a_link_that_only_passes_through_the_workspace_is_refused(instance):
    safe = instance.write("safe/tool.py")
    instance.link("workspace/hop", safe)
    instance.link("tool.py", "workspace/hop")
    assert "passes through" in instance.get_load_error(instance.with_tool("command: [python, tool.py]"))


def test_dots_that_a_program_may_cancel_as_text_are_refused(instance):
    instance.link("far", "a/b/c")
    assert INSIDE_WORKSPACE_MESSAGE in instance.get_load_error(
        instance.with_tool("command: [node, far/../workspace/tool.js]")
    )


def test_a_workspace_that_is_a_link_is_known_by_its_target(instance):
    instance.link("workspace", instance.write("real/file").parent)
    assert instance.load("name: shop").workspace == instance.root / "real"
    assert INSIDE_WORKSPACE_MESSAGE in instance.get_load_error(instance.with_tool("command: [python, real/tool.py]"))


def test_a_hard_link_in_the_workspace_is_refused(instance):
    text = instance.with_tool("command: [python, tool.py]")
    script = instance.write("tool.py")
    instance.write("workspace/sub/other")
    os.link(script, instance.root / "backup.py")
    assert instance.load(text).tools
    os.link(script, instance.root / "workspace/sub/copy.py")
    assert "has a hard link inside" in instance.get_load_error(text)


@pytest.mark.parametrize(
    "head", ["#!DIR/python\n", "#!/usr/bin/env -S DIR/python -u\r\n", "#!/bin/sh\n'''exec' 'DIR/python' \"$0\"\n"]
)
def test_an_interpreter_inside_the_workspace_is_refused(instance, head):
    text = instance.with_tool("command: [./outer]")
    instance.write("outer", f"#!{instance.root}/inner\n", 0o755)
    instance.write("inner", head.replace("DIR", f"{instance.root}/safe"), 0o755)
    assert instance.load(text).tools
    instance.write("inner", head.replace("DIR", f"{instance.root}/workspace"), 0o755)
    assert "workspace/python is inside" in instance.get_load_error(text)


def test_a_package_installed_editable_from_the_workspace_is_refused(instance):
    text = instance.with_tool("command: [venv/bin/python, -m, mine]")
    instance.link("venv/bin/python", sys.executable)
    instance.write("venv/lib/python3.11/site-packages/mine.pth", f"{instance.root}/src\n")
    assert instance.load(text).tools
    instance.write("venv/lib/python3.11/site-packages/mine.pth", f"{instance.root}/workspace/src\n")
    assert INSIDE_WORKSPACE_MESSAGE in instance.get_load_error(text)


def test_an_inherited_path_through_the_workspace_is_refused_unless_replaced(instance, monkeypatch):
    monkeypatch.setenv("PATH", f"/usr/bin:{instance.root}/workspace/bin")
    assert "in PATH" in instance.get_load_error(instance.with_tool("command: [x]"))
    assert instance.load(instance.with_tool("command: [x], env: {PATH: /usr/bin}")).tools


def test_a_command_with_too_many_directories_is_refused(instance):
    assert "too often" in instance.get_load_error(instance.with_tool(f"command: [sh, -c, '{'cd a; ' * 40}']"))


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        (".", "the config"),
        ("..", "passes through the workspace"),
        ("/", "the config"),
        (".lever-state/work", "inside the state directory"),
        ("lever.d", "the config directory"),
        ("lever.yaml", "not a directory"),
        ("workspace/sub/..", "passes through the workspace"),
        (Path(lever.__file__).parent, "lever's own code"),
        (Path(sys.executable).parent, "lever's own code"),
    ],
)
def test_the_workspace_may_not_hold_what_decides(instance, tree, message):
    error = instance.get_load_error(f"name: shop\ntree: {tree}")
    assert error.startswith("lever.yaml:2: ") and message in error


@pytest.mark.parametrize("link", ["lever.yaml", ".lever-state", "lever.d", "lever.d/more.yaml"])
def test_levers_files_may_not_link_into_the_workspace(instance, link):
    assert instance.load("name: shop")
    instance.link(link, instance.write("workspace/target", "name: shop"))
    assert INSIDE_WORKSPACE_MESSAGE in instance.get_load_error()


@pytest.mark.parametrize(
    ("directory", "message"),
    [
        (".", "not inside the workspace"),
        ("../elsewhere", "not inside the workspace"),
        ("/elsewhere", "not inside the workspace"),
        ("team/a", "inside the directory of worker a"),
        ("team/a/b", "inside the directory of worker a"),
        ("team", "inside the directory of worker b"),
        ("Team/A", "inside the directory of worker a"),
    ],
)
def test_a_worker_has_a_directory_of_its_own_in_the_workspace(instance, directory, message):
    text = "name: shop\nworkers: [{name: a, dir: team/a}, {name: b, dir: DIR}]"
    assert instance.load(text.replace("DIR", "team/ab")).agents["b"].directory == instance.root / "workspace/team/ab"
    assert message in instance.get_load_error(text.replace("DIR", directory))


@pytest.mark.parametrize("directory", ["out/b", "loop", "file"])
def test_nothing_planted_in_the_workspace_fails_a_load_or_is_followed(instance, directory):
    instance.write("workspace/file")
    instance.link("workspace/out", "..")
    instance.link("workspace/loop", "loop")
    config = instance.load(f"name: shop\nworkers: [{{name: b, dir: {directory}}}]")
    with pytest.raises(OSError):
        open_directory_no_follow(config.workspace, config.agents["b"].directory, create=True)
    assert not (instance.root / "b").exists()
