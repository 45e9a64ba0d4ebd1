"""How much one agent that floods, stalls or never reads slows the calls of another."""

import asyncio
import dataclasses
import functools
import multiprocessing
from collections.abc import Callable, Coroutine, Iterator
from urllib.parse import urlsplit

import uvloop

from bench import fixture_instance, targets
from bench.load import Target, measure_connection_rate, run_load
from lever.common.errors import LeverError
from lever.common.limits.net import ACTIVE_WINDOW_SECONDS, MAX_MESSAGE_VALUES
from tests.support.client import STATELESS, Agent

Flood = Callable[[], Coroutine[None, None, object]]
_FLOOD_DURATION_SECONDS = 600


def measure_slowdowns(agent: Agent, flooder: Agent) -> Iterator[tuple[str, float, float]]:
    """Yield each flood's name and the factors by which it raises the median and the mean latency of `agent`."""
    measured_target, processes = (
        fixture_instance.make_direct_target_factory(agent, "captool")(100),
        multiprocessing.get_context("fork"),
    )
    for name, flood in _build_floods(flooder).items():
        baseline = uvloop.run(run_load(measured_target, 1, ACTIVE_WINDOW_SECONDS))
        flood_process = processes.Process(target=_run_flood, args=(flood,))
        flood_process.start()
        try:
            uvloop.run(run_load(measured_target, 1, 1.5))  # while the flood process connects
            under_load = uvloop.run(run_load(measured_target, 1, ACTIVE_WINDOW_SECONDS))
            if not flood_process.is_alive():
                raise LeverError(f"this flood failed: {name}")
        finally:
            flood_process.kill()
            flood_process.join()
        median = under_load.median_microseconds / baseline.median_microseconds
        yield name, median, baseline.calls_per_second / under_load.calls_per_second


def _build_floods(flooder: Agent) -> dict[str, Flood]:
    call = fixture_instance.make_direct_target_factory(flooder, "captool")
    small = call(100)
    refused = dataclasses.replace(
        targets.build_call_target(100, flooder, "captool", STATELESS, {}), expected_bytes=b"isError"
    )
    token_target = targets.build_post_target(flooder, "/tokens", {"tool": "captool", "op": "echo"}, {}, b'"token"')

    def build_keys_target(count: int) -> Target:
        params = {"name": "echo", "arguments": dict.fromkeys(map(str, range(count)), 0)}
        return targets.build_request_target(flooder, "captool", "tools/call", params, STATELESS, {}, b"isError")

    def closed_loop(target: Target, callers: int) -> Flood:
        return functools.partial(run_load, target, callers, _FLOOD_DURATION_SECONDS)

    return {
        "16 callers × 100 B": closed_loop(small, 16),
        "256 callers × 100 B": closed_loop(small, 256),
        "2 callers × 1 MB": closed_loop(call(1_000_000), 2),
        "4 callers × 8 MB": closed_loop(call(8_000_000), 4),
        "64 callers, refused": closed_loop(refused, 64),
        "64 callers, minting": closed_loop(token_target, 64),
        "1 caller × 1,500 keys": closed_loop(build_keys_target(1500), 1),
        "1 caller × the most keys": closed_loop(build_keys_target(MAX_MESSAGE_VALUES - 100), 1),
        "1 pipeline, 200 deep": lambda: _pipeline_requests(refused, 200),
        "16 callers, a connection for each call": lambda: measure_connection_rate(small, 16, _FLOOD_DURATION_SECONDS),
        "256 idle connections": lambda: _stall_connections(small, 256, b""),
        "256 slow headers": lambda: _stall_connections(small, 256, small.encode_request()[:20], b"x"),
        "256 slow bodies": lambda: _stall_connections(small, 256, call(10_000).encode_request()[:-5000], b"x"),
        "16 that never read 8 MB": lambda: _stall_connections(small, 16, call(8_000_000).encode_request()),
    }


def _run_flood(flood: Flood) -> None:
    uvloop.run(flood())


async def _open_connection(target: Target) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    return await asyncio.open_connection("127.0.0.1", urlsplit(target.url).port, ssl=target.tls)


async def _pipeline_requests(target: Target, depth: int) -> None:
    reader, writer = await _open_connection(target)
    while True:
        writer.write(target.encode_request() * depth)
        for _ in range(depth):
            await reader.readuntil(target.expected_bytes)


async def _stall_connections(target: Target, callers: int, initial_bytes: bytes, repeated_bytes: bytes = b"") -> None:
    """Send `initial_bytes` on each connection, then `repeated_bytes` ten times a second. Responses are never read."""
    writers = [(await _open_connection(target))[1] for _ in range(callers)]
    data = initial_bytes
    while True:
        for writer in writers:
            writer.write(data)
        data = repeated_bytes
        await asyncio.sleep(0.1)
