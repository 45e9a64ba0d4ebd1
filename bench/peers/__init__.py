"""Other MCP proxies, in front of the same servers as lever. They do no TLS, token check or audit.

Each has a virtual environment of its own, pinned by `NAME.txt`, and a launcher that takes a port and then the
server's URL or command.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bench.processes import get_last_line, run_server
from bench.upstreams import ROOT, ToolConfig
from lever.common.errors import LeverError
from tests.support.client import HANDSHAKE
from tests.support.instance import find_free_port

_HERE = Path(__file__).parent


@dataclass(frozen=True)
class Peer:
    """`era` is the one in which it serves calls fastest."""

    name: str
    launcher: str
    era: str
    http_label_suffix: str = ""

    @property
    def requirements_path(self) -> Path:
        return _HERE / f"{self.name}.txt"

    def get_label(self, tool: ToolConfig) -> str:
        requirement = next(
            line for line in self.requirements_path.read_text().splitlines() if line.startswith(f"{self.name}==")
        )
        return requirement.replace("==", " ") + ("" if "command" in tool else self.http_label_suffix)

    def install(self, directory: Path) -> Path:
        """Return the peer's Python, installing it in `directory` unless it already has these requirements."""
        venv = directory / self.name
        python, stamp = venv / "bin" / "python", venv / "pins.txt"
        if not (python.exists() and stamp.exists() and stamp.read_bytes() == self.requirements_path.read_bytes()):
            print(f"Setting up {venv}", file=sys.stderr)
            _run_setup_command("venv", "--clear", "--without-pip", venv)
            _run_setup_command(
                "pip",
                "--python",
                python,
                "install",
                "--quiet",
                "--disable-pip-version-check",
                "-r",
                self.requirements_path,
            )
            stamp.write_bytes(self.requirements_path.read_bytes())
        return python.absolute()

    @contextlib.contextmanager
    def run_proxy(self, python: Path, tool: ToolConfig, home: Path) -> Iterator[str]:
        """Yield its address. It gets none of the user's settings, which could name a web proxy or a collector."""
        port, upstream = find_free_port(), tool.get("command") or [f"http://{tool['backend']}"]
        env = {"PATH": os.defpath, "HOME": str(home)}
        with run_server([python, _HERE / self.launcher, str(port), *upstream], port, cwd=ROOT, env=env):
            yield f"http://127.0.0.1:{port}"


def _run_setup_command(*arguments: str | Path) -> None:
    result = subprocess.run([sys.executable, "-m", *arguments], capture_output=True)
    if result.returncode:
        raise LeverError(f"it could not be installed: {get_last_line(result.stderr)}")


PEERS = (
    Peer("mcp-proxy", "run_mcp_proxy.py", HANDSHAKE, http_label_suffix=", two in a chain"),
    Peer("fastmcp", "run_fastmcp.py", HANDSHAKE),
)
