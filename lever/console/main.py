"""The console process. The broker runs `python -m lever.console.main LISTENER_FD ADMIN_SOCKET`.

It writes a line to stdout when it is ready, and exits at the end of stdin, which also occurs if the broker is killed.
"""

import logging
import os
import socket
import sys
import threading
from pathlib import Path

import uvicorn
import uvloop

from lever.common.limits.net import MAX_BACKLOG_CONNECTIONS, MAX_HEADER_BYTES, REQUEST_TIMEOUT_SECONDS
from lever.console.app import build_app
from lever.console.broker_client import BrokerClient
from lever.console.connection_limiter import ConnectionLimiter
from lever.console.sessions import SessionCache
from lever.console.static_site import SECURITY_HEADERS


def _exit_at_end_of_input() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(0)  # there is no state to save, and a graceful shutdown would wait for long polls


async def _serve(listener: socket.socket, admin_socket: Path) -> None:
    broker, connections = BrokerClient(admin_socket), ConnectionLimiter()
    sessions = SessionCache(broker)
    await sessions.load()
    config = uvicorn.Config(
        build_app(listener.getsockname()[1], broker, sessions, connections),
        http=connections.create_protocol_class(),
        h11_max_incomplete_event_size=MAX_HEADER_BYTES,
        timeout_keep_alive=int(REQUEST_TIMEOUT_SECONDS),
        backlog=MAX_BACKLOG_CONNECTIONS,
        ws="none",
        lifespan="off",
        headers=list(SECURITY_HEADERS.items()),
        server_header=False,
        proxy_headers=False,  # by default uvicorn trusts X-Forwarded-For from loopback, which is every peer here
        access_log=False,  # a link's path contains its token
        log_config=None,
        timeout_graceful_shutdown=0,
    )
    config.load()
    print("ready", flush=True)
    await uvicorn.Server(config).serve([listener])


def main() -> None:
    threading.Thread(target=_exit_at_end_of_input, daemon=True).start()
    # uvicorn logs a warning for each malformed request, with which any local peer could fill the log.
    logging.basicConfig(level=logging.ERROR, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    uvloop.run(_serve(socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2])))


if __name__ == "__main__":
    main()
