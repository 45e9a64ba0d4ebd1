"""The HOST:PORT notation. Each caller validates the host, because the permitted forms differ."""

import re

MAX_PORT = 65535
_PORT = re.compile("[1-9][0-9]{0,4}")


def split_host_port(text: str) -> tuple[str, int | None]:
    """Split HOST or HOST:PORT. An IPv6 host retains its brackets, and the port is None if absent.

    Raises:
        ValueError: The port is invalid. The message omits `text`, which may be part of a URL with a credential.
    """
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]"):
        return text, None
    if not _PORT.fullmatch(port) or int(port) > MAX_PORT:
        raise ValueError(f"expected HOST or HOST:PORT, with a port from 1 to {MAX_PORT}")
    return host, int(port)


def format_host(host: str) -> str:
    """Return `host` as written in a URL: in brackets if it is an IPv6 address."""
    return f"[{host}]" if ":" in host else host


def format_host_port(host: str, port: int) -> str:
    return f"{format_host(host)}:{port}"
