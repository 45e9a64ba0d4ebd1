"""Find out whether a port can be listened on."""

import socket


def probe_port(host: str, port: int) -> int:
    """Listen briefly on `port` (0 for any free one), and return the port. Raise OSError on failure."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=family) as listener:
        return int(listener.getsockname()[1])


def find_free_port(preferred: int = 0) -> int:
    """Return a loopback port that is currently free: `preferred`, if it is."""
    try:
        return probe_port("127.0.0.1", preferred)
    except OSError:
        return probe_port("127.0.0.1", 0)
