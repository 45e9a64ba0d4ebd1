"""Creates the sockets through which the broker serves a jail's or a sandbox's network namespace.

This is the only network code that runs inside, and it runs before the untrusted command. A socket belongs to the
namespace in which it was created, whereas the kernel checks the capabilities of the process that uses it. The broker
owns the user namespace, so it can configure the network through these sockets, and nothing inside needs a capability.
"""

import contextlib
import socket
import struct

MESSAGE_BYTES = 1024
_AF_NETLINK, _NETLINK_ROUTE, _NETLINK_NETFILTER = 16, 0, 12  # the broker also imports this module on macOS
_SOCKET_ARGUMENTS = {
    "routes": (_AF_NETLINK, socket.SOCK_RAW, _NETLINK_ROUTE),
    "rules": (_AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER),
    "log": (_AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER),
    "dns": (socket.AF_INET, socket.SOCK_DGRAM, 0),
    "tcp4": (socket.AF_INET, socket.SOCK_STREAM, 0),
    "tcp6": (socket.AF_INET6, socket.SOCK_STREAM, 0),
}

Sockets = dict[str, socket.socket]


def export_sockets(channel: socket.socket, proxy_port: int) -> None:
    """Create the sockets, send them over `channel` and close them. One that the kernel lacks is omitted."""
    sockets = {"proxy": socket.create_server(("127.0.0.1", proxy_port), backlog=socket.SOMAXCONN)}
    for name, arguments in _SOCKET_ARGUMENTS.items():
        with contextlib.suppress(OSError):
            sockets[name] = socket.socket(*arguments)
    send_sockets(channel, sockets)
    close_sockets(sockets)


def send_sockets(channel: socket.socket, sockets: Sockets) -> None:
    socket.send_fds(channel, [" ".join(sockets).encode()], [sock.fileno() for sock in sockets.values()])


def receive_sockets(channel: socket.socket) -> Sockets:
    """Receive what `send_sockets` sent. The result is empty if the peer has closed `channel`."""
    try:
        names, descriptors, _, _ = socket.recv_fds(channel, MESSAGE_BYTES, len(_SOCKET_ARGUMENTS) + 1)
    except ConnectionError:
        return {}
    received = [socket.socket(fileno=descriptor) for descriptor in descriptors]
    for sock in received:
        sock.set_inheritable(False)
    return dict(zip(names.decode().split(), received, strict=False))


def reset_on_close(connection: socket.socket) -> None:
    """Make `close` send RST, so that the peer cannot mistake an aborted connection for a complete one."""
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def close_sockets(sockets: Sockets) -> None:
    for sock in sockets.values():
        sock.close()
