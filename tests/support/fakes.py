"""An instance whose tools are fake servers, on any transport. fake_server.py lists the settings."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

from lever.net.admin_client import send_request
from lever.store.state_paths import StatePaths
from tests.support.checks import make_grant, make_worker
from tests.support.client import Agent
from tests.support.instance import Instance, find_free_port
from tests.support.waiting import wait_until

SERVER_COMMAND = [sys.executable, "-S", "-E", str(Path(__file__).with_name("fake_server.py"))]
# Each name has the form DEPLOYMENT-ERA.
STDIO_TOOLS = ["stdio-handshake", "stdio-stateless"]
SERVED_TOOLS = ["served-handshake", "served-stateless", "served-sse"]
REMOTE_TOOLS = ["external-handshake", "external-stateless", "url-handshake", "url-stateless", "url-sse"]
ALL_TOOLS = STDIO_TOOLS + SERVED_TOOLS + REMOTE_TOOLS


class FakeServerInstance(Instance):
    """The manager and the worker `analyst` may use every op of every tool that is added."""

    def __init__(self, root):
        super().__init__(root, manager={"obtain": []}, workers=[make_worker("analyst", obtain=[])])
        self.tools = {}
        self.ports = {}
        self._servers = {}

    def add(self, name, keys=(), *, running=True, **settings):
        """Add a tool. `name` is DEPLOYMENT-ERA[-SUFFIX]. `keys` go into the tool's config, and `settings` to the
        server.
        """
        deployment, era = name.split("-")[:2]
        settings = {"era": era, **settings}
        port = self.ports[name] = find_free_port()
        if deployment == "stdio":
            tool = {"command": self._build_command(name, settings)}
        elif deployment in ("served", "fixed"):
            tool = {"command": self._build_command(name, settings | {"port": "{port}"})}
            tool |= {"transport": "sse" if era == "sse" else "http"}
            tool |= {"backend": f"127.0.0.1:{port}"} if deployment == "fixed" else {}
        else:
            address = f"127.0.0.1:{port}/{'sse' if era == 'sse' else 'mcp'}"
            tool = {"url": f"http://{address}"} if deployment == "url" else {"external": True, "backend": address}
            if running:
                self.serve(name, **settings)
        if "command" in tool and not {"sandbox", "egress"} & dict(keys).keys():
            tool["sandbox"] = False  # tests signal the pid in the server's journal, and share files with it
        self.tools[name] = {"name": name, "gate": "coarse", **tool, **dict(keys)}
        self.config["broker"]["tools"].append(self.tools[name])
        for agent in (self.config["manager"], *self.config["workers"]):
            agent["obtain"].append(make_grant("*", name))
        return self

    def serve(self, name, key="", **settings):
        """Start the server of a remote tool, replacing any running one."""
        self.stop(name)
        count_before = len(self.recorded_requests(name, "listening"))
        command = self._build_command(name, settings | {"port": self.ports[name]})
        self._servers[name] = subprocess.Popen(command, env={"FAKE_KEY": key}, stderr=subprocess.DEVNULL)
        wait_until(lambda: len(self.recorded_requests(name, "listening")) > count_before)

    def stop(self, name):
        if server := self._servers.pop(name, None):
            server.kill()
            server.wait()

    def up(self):
        """Start the broker without checking the exit code, because some tools are expected to fail."""
        self.write()
        self.run_lever("up", check=False)
        self.manager = self.enrol("manager")
        return self

    def clone_client(self, agent):
        """Return a new client for the same agent, with its own connection and MCP sessions."""
        return self._register_cleanup(Agent(agent.name, agent.url, agent.tls, agent.cert.parent))

    def send_request(self, admin_method, **body):
        """Call an admin method over the admin socket, which is faster than a `lever` command."""
        return send_request(StatePaths(self.state).admin_socket, admin_method, body)

    def get_status(self):
        return self.send_request("status")

    def recorded_requests(self, name, method):
        """Return the server's journal entries whose method or op is `method`."""
        path = self.root / f"{name}.journal"
        entries = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
        return [entry for entry in entries if method in (entry.get("method"), entry.get("params", {}).get("name"))]

    def read_log(self, name):
        return StatePaths(self.state).get_log_path(name).read_text(errors="replace")

    def close(self):
        with contextlib.ExitStack() as stack:
            for name in self._servers:
                stack.callback(self.stop, name)
            super().close()

    def _build_command(self, name, settings):
        return [
            *SERVER_COMMAND,
            str(self.root / f"{name}.journal"),
            *(f"{key}={value}" for key, value in settings.items()),
        ]


def get_server_identity(agent, tool):
    return json.loads(agent.call_with_token(tool, "whoami").text)


def is_tool_working(agent, tool, **options):
    reply = agent.call_with_token(tool, "echo", {"say": "hi"}, **options)
    return reply.ok and reply.text == "hi"


def start_streaming_call(agent, tool, op, arguments, **options):
    """Start a streaming call, and return the open reply and its first progress notification."""
    reply = agent.call_with_token(tool, op, arguments, meta={"progressToken": "p"}, stream=True, **options)
    return reply, next(reply.events())["params"]
