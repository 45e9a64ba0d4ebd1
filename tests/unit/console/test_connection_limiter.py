"""Eviction and timeout of the console's connections, on real sockets."""

import asyncio
import contextlib

import uvicorn
from uvicorn.server import ServerState

from lever.console.connection_limiter import ConnectionLimiter


async def unused_app(scope, receive, send):
    raise AssertionError("no test sends a complete request")


class Client:
    def __init__(self, reader, writer):
        self.reader = reader
        self.address = writer.get_extra_info("sockname")

    async def wait_until_closed(self):
        with contextlib.suppress(ConnectionResetError):
            assert await asyncio.wait_for(self.reader.read(), 15) == b""


@contextlib.asynccontextmanager
async def serve(limiter):
    """Yield a function that opens a connection, and the server's set of open connections."""
    config, state = uvicorn.Config(unused_app, log_config=None, ws="none"), ServerState()
    protocol_class, accepted = limiter.create_protocol_class(), asyncio.Queue()

    def create_protocol():
        accepted.put_nowait(None)
        return protocol_class(config, state, {})

    async def connect():
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        stack.callback(writer.close)
        await accepted.get()
        await asyncio.sleep(0)  # connection_made runs one loop iteration after the protocol is created
        return Client(reader, writer)

    with contextlib.ExitStack() as stack:
        server = await asyncio.get_running_loop().create_server(create_protocol, "127.0.0.1", 0)
        stack.callback(server.close)
        yield connect, state.connections
        for connection in list(state.connections):
            connection.transport.abort()
    await asyncio.sleep(0)


def test_new_connection_evicts_the_oldest_unprotected_one():
    async def run_test():
        limiter = ConnectionLimiter(max_connections=2)
        async with serve(limiter) as (connect, connections):
            protected, idle = await connect(), await connect()
            with limiter.protect(protected.address):
                newest = await connect()
                await idle.wait_until_closed()
                assert {connection.client for connection in connections} == {protected.address, newest.address}

    asyncio.run(run_test())


def test_connection_without_a_request_times_out():
    async def run_test():
        async with serve(ConnectionLimiter(timeout_seconds=0.01)) as (connect, connections):
            await (await connect()).wait_until_closed()
            assert not connections

    asyncio.run(run_test())
