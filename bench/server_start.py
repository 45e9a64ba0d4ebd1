"""Time the start of one stdio server outside a sandbox, inside one, and inside one that has the workspace."""

import contextlib
import os
import shutil
import statistics
import time
from pathlib import Path

from bench import upstreams
from lever.net.admin_client import send_request
from lever.store.state_paths import StatePaths
from tests.support.instance import Instance

_SANDBOX_KEYS = {"unsandboxed": False, "sandboxed": True, "workspace": {"workspace": True}}


def measure_start_seconds(directory: Path, round_count: int) -> dict[str, float]:
    """Return the median seconds from `connect` to a listed server, for each kind of sandbox, in alternating rounds."""
    shutil.copytree(upstreams.ROOT / "bench/servers", directory / "code/bench/servers")
    command = upstreams.build_server_command("stdio")
    common_keys = {"command": command, "cwd": os.fspath(directory / "code"), "protocol": "handshake"}
    tools = [{"name": name, "sandbox": keys, **common_keys} for name, keys in _SANDBOX_KEYS.items()]
    samples: dict[str, list[float]] = {name: [] for name in _SANDBOX_KEYS}
    with contextlib.closing(Instance(directory / "instance", tools)) as instance:
        admin_socket = StatePaths(instance.up().state).admin_socket
        for name in [*samples] * round_count:
            send_request(admin_socket, "disconnect", {"tool": name})
            start_time = time.perf_counter()
            response = send_request(admin_socket, "connect", {"tool": name})
            samples[name].append(time.perf_counter() - start_time)
            if response["state"] != "connected":
                raise RuntimeError(f"the tool {name} did not start: {response}")
    return {name: statistics.median(seconds) for name, seconds in samples.items()}
