import sys

import pytest

from lever.config.schema import CredentialReference, OAuthConfig, ServiceHostConfig

URL = "url: 'https://example.com/mcp'"
HTTP = "command: [x, '{port}'], transport: http"
HOST = f"{{name: laptop, address: '[::1]:7443', fingerprint: 'sha256:{'AB' * 32}'}}"


@pytest.mark.parametrize(
    ("keys", "transport", "url", "backend"),
    [
        ("command: [x]", "stdio", None, None),
        ("command: [x], backend: 'localhost:3201'", "captool", None, "127.0.0.1:3201"),
        (HTTP, "http", "http://127.0.0.1:{port}/mcp", None),
        ("command: [x], env: {PORT: '{port}'}, transport: sse", "sse", "http://127.0.0.1:{port}/sse", None),
        (HTTP + ", url: 'http://[::1]:{port}/a'", "http", "http://[::1]:{port}/a", None),
        ("command: [x], transport: http, backend: '[::1]:3300/a'", "http", "http://[::1]:3300/a", "[::1]:3300"),
        ("external: true, backend: '127.0.0.1:3300'", "http", "http://127.0.0.1:3300/mcp", None),
        ("external: true, backend: '127.0.0.1:3300/', transport: sse", "sse", "http://127.0.0.1:3300/", None),
        ("external: true, backend: 'a.test:81', allow_non_loopback: true", "http", "http://a.test:81/mcp", None),
        ("url: 'HTTPS://example.com/a?k=1', external: false", "http", "https://example.com/a?k=1", None),
        ("url: 'http://localhost:3300/sse', transport: sse", "sse", "http://localhost:3300/sse", None),
        ("url: 'http://a.test/mcp', allow_non_loopback: true", "http", "http://a.test/mcp", None),
    ],
)
def test_each_server_deployment(instance, keys, transport, url, backend):
    tool = instance.tool(keys)
    assert (tool.transport, tool.url, tool.backend) == (transport, url, backend)
    third_party = transport != "captool"
    assert (tool.shared, tool.relay) == (not third_party, {"elicitation"} if third_party else set())
    assert (tool.autostart, tool.protocol, tool.pin, tool.served_paths) == (True, "auto", True, ())


def test_settings_are_read(instance):
    tool = instance.tool(
        URL + ", headers: {A: b, C: {file: key, prefix: 'Bearer '}}, shared: true, autostart: false, pin: false,"
        " relay: [], protocol: handshake, oauth: {client_id: me, client_secret: {secret: s}, scope: [a, b], port: 81}"
    )
    assert tool.headers == {"A": "b", "C": CredentialReference(file=instance.root / "key", prefix="Bearer ")}
    assert tool.oauth == OAuthConfig("me", CredentialReference(secret="s"), "a b", 81)
    assert (tool.shared, tool.autostart, tool.pin, tool.relay, tool.protocol) == (
        True,
        False,
        False,
        set(),
        "handshake",
    )


def test_python_is_levers_own_only_for_captool(instance, monkeypatch):
    other = instance.write("bin/python", "", 0o755)
    monkeypatch.setenv("PATH", str(other.parent))
    assert instance.tool("command: [python]").command == (str(other),)
    assert instance.tool("command: [python], transport: captool").command == (sys.executable,)


def test_a_tool_on_a_service_host(instance):
    text = instance.with_server("host: laptop") + f"  service_hosts: [{HOST}]"
    config = instance.load(text)
    tool = config.tools["t"]
    assert (
        tool.host
        == config.broker.service_hosts["laptop"]
        == ServiceHostConfig("laptop", "::1", 7443, "sha256:" + "ab" * 32)
    )
    assert (tool.transport, tool.command, tool.url) == ("host", (), None)
    assert "Did you mean `laptop`?" in instance.get_load_error(text.replace("host: laptop", "host: lapto"))
    assert "64 hex digits" in instance.get_load_error(text.replace("AB'", "'"))
    assert "HOST:PORT" in instance.get_load_error(text.replace(":7443", ""))
    assert "repeated" in instance.get_load_error(text.replace(HOST, f"{HOST}, {HOST}"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("url: 'http://a.test/hunter2'", "allow_non_loopback"),
        ("url: 'http://127.0.0.1.a.test/hunter2'", "allow_non_loopback"),
        ("external: true, backend: '192.0.2.1:80/hunter2'", "allow_non_loopback"),
        ("url: 'https://me:hunter2@a.test/'", "no user name"),
        ("url: 'ws://a.test/hunter2'", "starts with https://"),
        ("url: 'a.test/hunter2'", "starts with https://"),
        ('url: "https://a.test/hunter2\\n"', "no space"),
        ("url: 'https://a.test\\hunter2'", "backslash"),
        ("url: 'https://a.test:hunter2/'", "valid host and port"),
        ("url: 'https:///hunter2'", "valid host and port"),
        ("url: 'https://a.test/#hunter2'", "fragment"),
        ("url: 'https://a.test/{agent}'", "placeholder"),
        ("external: true, backend: 'http://127.0.0.1:1/hunter2'", "no scheme"),
        ("external: true", "has no `backend`"),
        ("external: yes", "`true` or `false`"),
        ("backend: '127.0.0.1:3300'", "`external: true`"),
        ("external: true, command: [x]", "does not go with `external: true`"),
        ("command: [x], " + URL, "`transport: http`"),
        ("command: [x], headers: {A: b}", "`headers` does not go with a stdio command"),
        ("command: [x], host: a", "`host` does not go"),
        ("host: a, env: {A: b}", "`env` does not go with a tool on a service host"),
        (URL + ", cwd: a", "`cwd` does not go"),
        (URL + ", transport: stdio", "needs a `command`"),
        (URL + ", transport: sse, protocol: stateless", "always has a handshake"),
        (URL + ", relay: [root]", "Did you mean `roots`?"),
        (URL + ", oauth: {scope: a}, headers: {authorization: b}", "one of the two"),
        (URL + ", oauth: {client_secret: {secret: a}}", "needs a `client_id`"),
        (URL + ", oauth: {client_id: a, client_secret: hunter2}", "{secret: NAME}"),
        (URL + ", headers: {A: b, a: c}", "repeats `A`"),
        (URL + ", headers: {MCP-Session-Id: a}", "lever sets"),
        (URL + ", headers: {Authorization Bearer hunter2}", "not the name of an HTTP header"),
        (URL + ', headers: {A: "hunter2\\r\\nB: c"}', "one line"),
        (URL + ", headers: {A: {secret: Hunter2=hunter2}}", "not the value"),
        (URL + ", headers: {A: {secret: lever.oauth.t}}", "lower-case"),
        (URL + ", headers: {A: {hunter2}}", "in quotes"),
        (URL + ", headers: {A: {secret: a, file: b}}", "either"),
        (URL + ", headers: {A: {file: workspace/key}}", "inside the workspace"),
        ("command: [x], env: {A: {file: 'keys/{agent}'}}", "does not expand"),
        ("command: [x], env: {PATH: {secret: a}}", "plain text"),
        ("command: [x], cwd: '{agent}'", "does not expand"),
        ("command: [x, '{agent}'], shared: true", "`shared: false`"),
        ("command: [x], env: {A: '{agent}'}, transport: http, backend: '127.0.0.1:81'", "share one port"),
        ("command: [x], backend: '127.0.0.1:81', shared: false", "share one port"),
        ("command: [x], backend: '127.0.0.1:81/mcp'", "`transport: http`"),
        ("command: [x], transport: http", "which port"),
        ("command: [x, '{port}']", "a stdio command has no"),
        (HTTP + ", url: 'http://a.test:{port}/'", "loopback"),
        (HTTP + ", url: 'http://127.0.0.1:81/'", "use `backend`"),
        ("command: [lever-tool-db], transport: stdio", "only captool"),
        ("command: [lever-tool-db], relay: [roots]", "Remove `relay`"),
        ("command: [lever-tool-db], sandbox: false", "does not go with a captool tool"),
        ("command: [x], sandbox: {reed: [a]}", "Did you mean `read`"),
        ("command: [x], sandbox: false, egress: [a.test]", "Remove one of the two"),
        ("command: [x], egress: ['https://u:hunter2@a.test']", "with no scheme"),
        ("command: [x], shared: true, sandbox: {write: ['a/{agent}']}", "the tool is shared"),
        ("url: 'https://a.test', egress: [a.test]", "only with a third-party `command`"),
    ],
)
def test_an_error_names_the_cause_and_no_credential(instance, keys, message):
    error = instance.get_tool_error(keys)
    assert message in error and "hunter2" not in error


def test_the_workspace_is_kept_out_for_each_agent(instance):
    text = instance.with_server("command: [node, '{agent}/server']")
    assert instance.load(text + "workers: [{name: a}]").tools
    assert "inside the workspace" in instance.get_load_error(text + "workers: [{name: a}, {name: workspace}]")


@pytest.mark.parametrize(
    ("keys", "served"),
    [
        ("command: [npx, -y, '@a/files', 'workspace/{agent}', elsewhere]", ["workspace/{agent}"]),
        ("command: [uvx, --from, a, git-server, --repository, 'workspace/my repo']", ["workspace/my repo"]),
        ("command: [uv, run, --project, a, python, -u, s.py, --directory=workspace]", ["workspace"]),
        ("command: [python, -m, a, workspace/go, 'workspace/b,workspace/go/c']", ["workspace/go", "workspace/b"]),
        ("command: [x, mcp, workspace]", ["workspace"]),
        ("command: [x, ., workspace/a]", ["workspace"]),
        ("command: [x], cwd: ..", ["workspace"]),
        ("command: [x], env: {MEMORY_FILE_PATH: workspace/memory.json}", ["workspace/memory.json"]),
        ("command: [/bin/cat, --verbose, a], cwd: workspace/a", ["workspace/a"]),
        ("command: [python3, -u, /srv/server.py], cwd: workspace, env: {API_KEY: a/b}", ["workspace"]),
    ],
)
def test_data_in_the_workspace_is_served_from_a_sandbox_by_default(instance, keys, served):
    tool = instance.tool(keys)
    assert tool.sandbox and tool.served_paths == tuple(instance.root / path for path in served)
    assert instance.tool(keys + ", sandbox: false").sandbox is None


@pytest.mark.parametrize(
    "keys",
    [
        "command: [DIR/server]",
        "command: [node, DIR/server]",
        "command: [node, --require, hook, DIR/server]",
        "command: [python3, -m, DIR.server]",
        "command: [ruby, -I, lib, DIR/server]",
        "command: [env, -u, A, B=c, DIR/server]",
        "command: [timeout, 5s, DIR/server]",
        "command: [wrapper, node, DIR/server]",
        "command: [npx, -y, ./DIR]",
        "command: [uvx, --from, DIR, server]",
        "command: [uv, run, --directory, DIR, server]",
        "command: [sh, -c, 'exec $0', DIR/server]",
        "command: [docker, run, image, -v, './DIR:/app']",
        "command: [x, DIR/hook.js]",
        "command: [x, --plugin-dir, DIR]",
        "command: [x, --keyfile=DIR/a]",
        "command: [x], env: {PYTHONPATH: DIR}",
        "command: [x], env: {HOME: DIR}",
        "command: [x], env: {GOOGLE_APPLICATION_CREDENTIALS: DIR/a.json}",
        "command: [x], env: {A: {file: DIR/a}}",
        "command: [npx, /srv/server], cwd: DIR",
        "command: [uvx, server], cwd: DIR",
        "command: [python3, -m, server], cwd: DIR",
        "command: [node, server], cwd: DIR",
        "command: [/bin/cat], cwd: DIR, env: {PATH: '/bin:'}",
        "command: [/bin/cat], cwd: DIR, env: {NODE_OPTIONS: --require hook}",
    ],
)
def test_code_and_credentials_in_the_workspace_are_refused_regardless(instance, keys):
    assert instance.tool(keys.replace("DIR", "other") + ", sandbox: false").served_paths == ()
    keys = keys.replace("DIR", "workspace")
    assert "agents can read and write" in instance.get_tool_error(keys + ", sandbox: false")
    assert "agents can read and write" in instance.get_tool_error(keys)
