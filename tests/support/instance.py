"""A lever instance in a temporary directory, driven through the real `lever` and `lever-agent` programs.

instance = make_instance(tools=[make_probe_config()], manager={"obtain": [{"tool": "probe", "op": "echo"}]}).up()
manager = instance.enrol("manager")
assert manager.call_with_token("probe", "echo", {"text": "hi"}).text == "hi"
assert len(instance.get_calls()) == 1
"""

import contextlib
import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import yaml

from lever.agent.state_directory import AgentStateDirectory
from lever.auth.pki.keys import generate_key, make_csr
from lever.auth.pki.ticket import Ticket
from lever.common.errors import LeverError
from lever.common.file_locks import get_lock_holder_pid
from lever.common.files import write_atomic
from lever.net.admin_client import BrokerNotRunningError, send_request
from lever.store.state_paths import StatePaths
from tests.support.client import Agent, Client
from tests.support.waiting import is_process_alive, wait_until

SCRIPTS_DIRECTORY = Path(sysconfig.get_path("scripts"))
_USER_ENV_PREFIXES = ("LEVER_", "XDG_", "CLAUDE_", "CODEX_", "GEMINI_", "OPENCODE_", "ANTHROPIC_", "OPENAI_", "GOOGLE_")
PROBE_OPS = ("big", "crash", "echo", "read", "refuse", "slow", "whoami")


def make_probe_config(name="probe", **overrides):
    """Return the config of a tool that runs probe.py, with every op enabled."""
    return {
        "name": name,
        "command": [sys.executable, str(Path(__file__).with_name("probe.py"))],
        "transport": "captool",
        "operations": list(PROBE_OPS),
        **overrides,
        "env": {"PROBE_CALLS": f"{name}.calls", **overrides.get("env", {})},
    }


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run_program(program, *args, cwd, home, check=True, input=""):
    """Run one of lever's programs, isolated from the user's settings."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(_USER_ENV_PREFIXES)}
    result = subprocess.run(
        [SCRIPTS_DIRECTORY / program, *map(str, args)],
        cwd=cwd,
        env=env | {"HOME": str(home)},
        input=input,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert not check or result.returncode == 0, (
        f"{program} {args} exited {result.returncode}:\n{result.stdout}{result.stderr}"
    )
    return result


def _stop_lock_holder(lock_path, signal_number):
    """Signal the process holding `lock_path`, if any, and wait for it. On timeout, kill it and fail the test."""
    if pid := get_lock_holder_pid(lock_path):
        os.kill(pid, signal_number)
        try:
            wait_until(lambda: not is_process_alive(pid))
        except AssertionError:
            os.kill(pid, signal.SIGKILL)
            raise


class Instance:
    """`config` is lever.yaml as a dict; `tools` is short for its `broker.tools`. Edit it, then `reload()`."""

    def __init__(self, root, tools=(), **config):
        self.root = root
        self.state = root / ".lever-state"
        self.config = {"name": "test", "tree": "workspace", **config}
        self.config["broker"] = {"jail_port": find_free_port(), "tools": list(tools), **config.get("broker", {})}
        self.port = self.config["broker"]["jail_port"]
        self.url = f"https://127.0.0.1:{self.port}"
        self._cleanup = contextlib.ExitStack()
        (root / self.config["tree"]).mkdir(parents=True, exist_ok=True)
        self.home = self._create_directory("home")
        self.write()

    @property
    def pid(self):
        """The broker's process id, or None while it is stopped."""
        return get_lock_holder_pid(StatePaths(self.state).lock_file)

    def write(self):
        (self.root / "lever.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(self.config)), sort_keys=False))

    def run_lever(self, *args, **options):
        """Run `lever ARGS`. It must exit 0 unless `check=False`."""
        return run_program("lever", *args, cwd=self.root, home=self.home, **options)

    def up(self):
        self.write()
        self.run_lever("up")
        return self

    def reload(self, **options):
        self.write()
        return self.run_lever("reload", **options)

    def down(self):
        self.run_lever("down")

    def kill(self):
        """kill -9 the broker."""
        _stop_lock_holder(StatePaths(self.state).lock_file, signal.SIGKILL)

    def get_status(self):
        """Return the output of `lever status --json`, without starting the CLI if the broker responds."""
        with contextlib.suppress(LeverError):
            return {"running": True, **send_request(StatePaths(self.state).admin_socket, "status")}
        return json.loads(self.run_lever("status", "--json", check=False).stdout)

    def tool(self, name="probe"):
        """Return the tool's entry in `lever status`."""
        return next(tool for tool in self.get_status()["tools"] if tool["name"] == name)

    def read_audit_records(self, *filters):
        return [json.loads(line) for line in self.run_lever("audit", "--json", *filters).stdout.splitlines()]

    def get_calls(self, name="probe"):
        """Return `{op, agent, arguments}` for each call that reached the probe tool `name`."""
        path = self.root / f"{name}.calls"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def create_ticket(self, agent):
        """Create a ticket and return its path. Start the CLI only if the broker is down or `agent` is revoked."""
        path = self._create_directory("ticket") / "ticket.json"
        with contextlib.suppress(BrokerNotRunningError):
            ticket = send_request(StatePaths(self.state).admin_socket, "ticket", {"agent": agent})
            if "secret" in ticket:
                write_atomic(path, json.dumps(ticket).encode())
                return path
        self.run_lever("ticket", agent, "--out", path, "--yes")
        return path

    def enrol(self, agent):
        """Enrol the agent with a new ticket and key, as a raw mTLS client."""
        ticket, key, directory = (
            Ticket.load(self.create_ticket(agent).read_bytes()),
            generate_key(),
            self._create_directory(agent),
        )
        with contextlib.closing(
            Client(ticket.broker, ssl.create_default_context(cadata=ticket.ca))
        ) as unauthenticated_client:
            reply = unauthenticated_client.post("/enrol", {"ticket": ticket.secret, "csr": make_csr(key)})
        assert reply.ok, reply
        client = self._register_cleanup(
            Agent(agent, ticket.broker, ssl.create_default_context(cadata=ticket.ca), directory)
        )
        client.ca.write_text(ticket.ca)
        client.cert.write_text(reply.json["cert"])
        client.key.write_bytes(key)
        client.tls.load_cert_chain(client.cert, client.key)
        return client

    def make_unauthenticated_client(self):
        """Return a client with no certificate."""
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        return self._register_cleanup(Client(self.url, tls))

    def clone_client(self, client):
        """Return a second connection with the same identity, for use by another thread."""
        return self._register_cleanup(Client(client.url, client.tls))

    def boot_gateway(self, agent, *flags):
        """Run `lever-agent boot` with a new ticket and a HOME of its own."""
        home = self._create_directory(agent)
        self._cleanup.callback(_stop_lock_holder, AgentStateDirectory(home / "agent").gateway_lock, signal.SIGTERM)
        return self._register_cleanup(
            Gateway(home, run_agent(home, "boot", "--ticket", self.create_ticket(agent), "--json", *flags))
        )

    def close(self):
        """Stop every client, every gateway and the broker."""
        try:
            self._cleanup.close()
        finally:
            _stop_lock_holder(StatePaths(self.state).lock_file, signal.SIGTERM)

    def _register_cleanup(self, client):
        self._cleanup.callback(client.close)
        return client

    def _create_directory(self, name):
        return Path(tempfile.mkdtemp(dir=self.root, prefix=f"{name}-"))


def run_agent(home, command, *args, **options):
    return run_program("lever-agent", command, "--dir", home / "agent", *args, cwd=home, home=home, **options)


class Gateway(Client):
    """A client of a running gateway. `info` is what `boot --json` printed."""

    def __init__(self, home, boot_result):
        self.home = home
        self.dir = home / "agent"
        self.info = json.loads(boot_result.stdout)
        super().__init__(self.info["gateway"])

    @property
    def pid(self):
        return get_lock_holder_pid(AgentStateDirectory(self.dir).gateway_lock)

    def run_agent_command(self, command, *args, **options):
        """Run `lever-agent COMMAND ARGS` as this agent. It must exit 0 unless `check=False`."""
        return run_agent(self.home, command, *args, **options)
