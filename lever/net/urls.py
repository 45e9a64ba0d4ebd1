"""Parse an http or https URL into its wire form."""

import re
from typing import NamedTuple
from urllib.parse import quote, urljoin, urlsplit

from lever.common.host_port import format_host

_DEFAULT_PORTS = {"http": 80, "https": 443}
_UNQUOTED_CHARS = "%/?:@!$&'()*+,;=[]"
_HOST = re.compile(r"[a-z0-9._:-]+")
# Python's codec is IDNA 2003, which encodes a name with one of these characters differently from registries.
_AMBIGUOUS = re.compile("[\u00df\u03c2\u200c\u200d]")


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int

    @property
    def authority(self) -> str:
        """The value of the Host header."""
        host = format_host(self.host)
        return host if self.port == _DEFAULT_PORTS[self.scheme] else f"{host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}"


def split_url(url: str) -> tuple[Origin, str]:
    """Return the origin of `url`, and its path with the query, in ASCII. A ValueError never includes any part of the
    URL.
    """
    try:
        parts = urlsplit(url)
        name = parts.hostname or ""
        port = _DEFAULT_PORTS[parts.scheme] if parts.port is None else parts.port
        origin = Origin(parts.scheme, name.encode("idna").decode(), port)
    except (ValueError, KeyError):
        origin = None
    if origin is None or origin.scheme not in _DEFAULT_PORTS or not _HOST.fullmatch(origin.host):
        raise ValueError("expected an http or https URL with a valid host and port")
    if _AMBIGUOUS.search(name):
        raise ValueError("the host name is ambiguous under IDNA; use its xn-- form")
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    return origin, quote(target, safe=_UNQUOTED_CHARS, errors="surrogateescape")


def resolve_reference(origin: Origin, target: str, reference: bytes) -> tuple[Origin, str]:
    """Resolve `reference`, from the response to `target`, into an origin and path. Raise ValueError if it is
    invalid.
    """
    try:
        url = urljoin(f"{origin}{target}", reference.strip().decode(errors="surrogateescape"))
    except ValueError:
        raise ValueError("the reference is not a valid URL") from None
    return split_url(url)
