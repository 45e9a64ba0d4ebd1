"""Two network namespaces connected by a veth pair."""

import contextlib
import os
import subprocess

import pytest

from tests.support.programs import require_program

LOCAL_ADDRESS, REMOTE_ADDRESS = "192.0.2.1", "192.0.2.2"


@contextlib.contextmanager
def connected_namespaces():
    """Yield the names of two new namespaces and a function that runs `ip`. Neither namespace has any other route."""
    program, names = require_program("ip"), [f"lever-{side}-{os.getpid()}" for side in ("near", "far")]
    if os.geteuid():
        pytest.skip("only root can make network namespaces")

    def run_ip(arguments):
        subprocess.run([program, *arguments.split()], check=True)

    with contextlib.ExitStack() as stack:
        for name in names:
            if (result := subprocess.run([program, "netns", "add", name], capture_output=True, text=True)).returncode:
                pytest.skip(f"cannot make a network namespace: {result.stderr.strip()}")
            stack.callback(run_ip, f"netns delete {name}")
        run_ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        for name, address in zip(names, (LOCAL_ADDRESS, REMOTE_ADDRESS), strict=True):
            for arguments in (f"address add {address}/30 dev cable", "link set cable up", "link set lo up"):
                run_ip(f"-n {name} {arguments}")
        yield *names, run_ip
