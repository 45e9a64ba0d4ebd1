"""A captool tool for tests. It appends each call that reaches it to the file that $PROBE_CALLS names."""

import asyncio
import json
import os
from typing import Any

from lever.captool import Call, Refused, Tool

tool = Tool("probe")


def record_call(op, call, **arguments):
    with open(os.environ["PROBE_CALLS"], "a") as file:
        file.write(json.dumps({"op": op, "agent": call.agent, "arguments": arguments}) + "\n")


@tool.op(read_only=True)
async def echo(call: Call, text: str) -> str:
    """Say it back."""
    record_call("echo", call, text=text)
    return text


@tool.op(read_only=True)
async def read(call: Call, table: Any = None, limit: Any = None) -> str:
    """Take arguments of any type, so that only the broker's rules can refuse them."""
    record_call("read", call, table=table, limit=limit)
    return f"rows of {table}"


@tool.op(read_only=True)
async def slow(call: Call, seconds: float = 60, until: str = "") -> str:
    """Report progress until the time is up or the file `until` exists. A cancellation is recorded as `cancelled`."""
    record_call("slow", call, seconds=seconds, until=until)
    try:
        for step in range(1, round(seconds / 0.02) + 1):
            call.progress(step)
            await asyncio.sleep(0.02)
            if os.path.exists(until):
                break
    except asyncio.CancelledError:
        record_call("cancelled", call)
        raise
    return "done"


@tool.op(read_only=True)
async def big(call: Call, size: int) -> str:
    """Answer with that many bytes."""
    record_call("big", call, size=size)
    return "x" * size


@tool.op(read_only=True)
async def whoami(call: Call) -> str:
    """Give the caller and this process, as JSON."""
    record_call("whoami", call)
    return json.dumps({"agent": call.agent, "folder": str(call.folder), "pid": os.getpid(), "env": dict(os.environ)})


@tool.op()
async def refuse(call: Call) -> str:
    """Say no."""
    record_call("refuse", call)
    raise Refused("the probe says no")


@tool.op()
async def crash(call: Call) -> str:
    """Exit with code 3 in the middle of the call."""
    record_call("crash", call)
    os.write(2, b"the probe crashed\n")
    os._exit(3)


if __name__ == "__main__":
    tool.run()
