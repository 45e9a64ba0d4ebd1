"""The first program in a tool's sandbox, which has no network of the host's and which no signal of the broker reaches.

It runs under `python -I -S`. Over the socket that it is given it hands the broker the network's sockets and waits
for one byte. It then sends a connection to the tool's port for each further byte. EOF tells it to stop the tool.
"""

import ctypes
import os
import signal
import socket
import sys
import threading
import time

from lever.common.limits.processes import TERMINATE_GRACE_SECONDS
from lever.net.monitor_handshake import connect_to_monitor
from lever.net.namespace.listeners import export_sockets
from lever.sandbox.process.watchdog import send_signal, terminate_process_groups

_PR_SET_DUMPABLE = 4
_NOT_STARTED_EXIT_CODE, _SIGNAL_EXIT_BASE = 127, 128  # as in a shell


def main() -> None:
    descriptor, proxy_port, host, port, *command = sys.argv[1:]
    connect_to_monitor()
    # Prevent the tool from tracing this process, and thereby from obtaining a socket that the broker uses.
    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
        sys.exit("the sandbox's first process cannot protect itself")
    broker_socket = socket.socket(fileno=int(descriptor))
    broker_socket.set_inheritable(False)
    export_sockets(broker_socket, int(proxy_port))
    if not broker_socket.recv(1):
        sys.exit(_NOT_STARTED_EXIT_CODE)
    try:
        tool_pid = os.posix_spawnp(
            command[0], command, os.environ, setpgroup=0, setsigdef=(signal.SIGPIPE, signal.SIGXFSZ)
        )
    except OSError as error:
        print(f"cannot start {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(_NOT_STARTED_EXIT_CODE)
    os.closerange(0, 2)  # the broker's pipes end when the tool closes them
    stopping = threading.Event()
    threading.Thread(
        target=_serve_connections, args=(broker_socket, (host, int(port)), tool_pid, stopping), daemon=True
    ).start()
    code = os.waitstatus_to_exitcode(os.waitpid(tool_pid, 0)[1])
    # The sandbox exits with this process, so first let the children of a wrapper such as npx terminate.
    if stopping.is_set():
        while send_signal(-tool_pid, 0):  # the broker sets the deadline
            time.sleep(0.02)
    for delay_seconds in terminate_process_groups([tool_pid], [], TERMINATE_GRACE_SECONDS, 0):
        time.sleep(delay_seconds)
    os._exit(code if code >= 0 else _SIGNAL_EXIT_BASE - code)


def _serve_connections(
    broker_socket: socket.socket, address: tuple[str, int], tool_pid: int, stopping: threading.Event
) -> None:
    while broker_socket.recv(1):
        try:
            with socket.create_connection(address, TERMINATE_GRACE_SECONDS) as connection:
                socket.send_fds(broker_socket, [b"c"], [connection.fileno()])
        except OSError:
            broker_socket.send(b"-")
    stopping.set()
    send_signal(-tool_pid, signal.SIGTERM)
