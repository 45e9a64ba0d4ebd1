"""A network that cannot be redirected. The test runs in a disposable network namespace."""

import subprocess
import sys

from tests.support.programs import require_program

PROGRAM = """
import asyncio, socket
from lever.common.errors import Reason, Refusal
from lever.net.namespace.server import NamespaceNetwork
from lever.net.namespace.listeners import export_sockets, receive_sockets

async def refuse_client(client):
    client.refuse(Refusal(Reason.NO_GRANT, client.label))

async def main():
    inner, outer = socket.socketpair()
    export_sockets(inner, 3128)
    network = NamespaceNetwork(receive_sockets(outer), (), refuse_client, ())
    reader, writer = await asyncio.open_connection("127.0.0.1", 3128)
    writer.write(b"CONNECT a.test:443 HTTP/1.1\\r\\n\\r\\n")
    print(network.warning, (await reader.readline()).decode().strip(), sep="\\n")
    await network.close()

asyncio.run(main())
"""


def test_the_brokers_own_namespace_is_never_reconfigured_and_the_proxy_still_serves():
    script = f'{require_program("ip")} link set lo up && "$0" -c "$1" && {require_program("ip")} route show'
    command = [require_program("unshare"), "-Urn", "sh", "-c", script, sys.executable, PROGRAM]
    warning, status_line, *routes = subprocess.check_output(command, text=True, timeout=60).splitlines()
    assert "the broker's own network namespace" in warning
    assert (status_line, routes) == ("HTTP/1.1 403 a.test:443", [])
