"""Instances whose tools run file_server.py."""

import os
import sys
from pathlib import Path

from tests.support.programs import require_program

FILE_SERVER = [os.path.realpath(sys.executable), str(Path(__file__).with_name("file_server.py"))]


def create_tool(name, *arguments, **keys):
    return {"name": name, "command": [*FILE_SERVER, *map(str, arguments)], "gate": "coarse", **keys}


def create_config(*tools):
    """Grant every op to the manager and to the worker `worker`."""
    require_program("bwrap")
    grants = {"obtain": [{"tool": tool["name"], "op": "*"} for tool in tools]}
    return {"tools": tools, "manager": grants, "workers": [{"name": "worker", **grants}]}


def write_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"<{name}>")
