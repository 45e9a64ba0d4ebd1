"""Parse paths and URLs from agents so that no tool can interpret them differently.

Parsers disagree on unusual input. Each function accepts only unambiguous forms, and otherwise returns None or an
empty value.
"""

import re
from urllib.parse import unquote

from lever.common.host_port import split_host_port
from lever.common.limits.capability import MAX_PERCENT_ENCODING_LAYERS

# A NUL or a line end cuts a path short in some tools, and a backslash is a separator in others.
_UNSAFE = re.compile("[\\\\\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
# Servers drop what follows `;`, `?` or `#`, and trim spaces, before they resolve a component.
_PARENT = re.compile(r"/\s*\.\.\s*(?:[/;?#]|\Z)")
_WHITESPACE = re.compile(r"\s")
_HOST = r"([a-z0-9_-]+(?:\.[a-z0-9_-]+)*|\[[0-9a-f:.]+\])"
_HOST_PATTERN = re.compile(_HOST, re.ASCII | re.IGNORECASE)
_URL = re.compile(rf"(https?)://{_HOST}(?::([1-9][0-9]{{0,4}}))?(?:[/?#]|\Z)", re.ASCII | re.IGNORECASE)
_DEFAULT_PORTS = {"http": "80", "https": "443"}


def decode_path(text: str) -> str | None:
    """Undo every layer of percent-encoding; None if that shows a control character or a backslash."""
    for _ in range(MAX_PERCENT_ENCODING_LAYERS + 1):
        decoded = unquote(text)
        if decoded == text:
            return None if _UNSAFE.search(text) else text
        text = decoded
    return None


def split_absolute_path(path: str) -> tuple[str, ...] | None:
    """Split an absolute `path` without `..` components, or return None. A leading `//` could name a host and is
    rejected.
    """
    decoded = decode_path(path)
    if decoded is None or not path.startswith("/") or decoded.startswith("//") or _PARENT.search(decoded):
        return None
    return tuple(part for part in path.split("/") if part not in ("", "."))


def is_host_port(text: str) -> bool:
    """Return whether `text` is HOST or HOST:PORT."""
    try:
        return _HOST_PATTERN.fullmatch(split_host_port(text)[0]) is not None
    except ValueError:
        return False


def get_url_addresses(url: str) -> tuple[str, ...]:
    """Return the destination of an http(s) `url` as HOST:PORT, and also as HOST if the port is the scheme's default."""
    match = _URL.match(url)
    if match is None or _UNSAFE.search(url) or _WHITESPACE.search(url):
        return ()
    host, default_port = match[2].lower(), _DEFAULT_PORTS[match[1].lower()]
    port = match[3] or default_port
    return (f"{host}:{port}", host) if port == default_port else (f"{host}:{port}",)
