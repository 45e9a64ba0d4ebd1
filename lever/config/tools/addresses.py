"""Parse a server's `url` and `backend`. Errors never include either value, since a URL may contain a key."""

import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from lever.common.host_port import format_host_port
from lever.config.broker_section import parse_host_and_port, parse_ip_address
from lever.config.schema import AGENT_PLACEHOLDER, PORT_PLACEHOLDER
from lever.config.yaml_nodes import ConfigNode

_DEFAULT_PATHS = {"http": "/mcp", "sse": "/sse"}
_URL_TEXT = re.compile(r"[!-\[\]-~]+")  # printable ASCII, with no space or backslash


@dataclass(frozen=True, slots=True)
class Backend:
    host: str
    port: int
    path: str

    @property
    def address(self) -> str:
        return format_host_port(self.host, self.port)

    def build_url(self, transport: str) -> str:
        return f"http://{self.address}{self.path or _DEFAULT_PATHS[transport]}"


def is_loopback(host: str) -> bool:
    address = parse_ip_address(host)
    return address is not None and address.is_loopback


def get_default_url(transport: str) -> str:
    """Return the URL template for a command that receives its port from lever."""
    return f"http://127.0.0.1:{PORT_PLACEHOLDER}{_DEFAULT_PATHS[transport]}"


def read_backend(node: ConfigNode) -> Backend:
    address, slash, path = node.as_text().partition("/")
    if not (host_port := parse_host_and_port(address)):
        raise node.build_type_error(
            "HOST:PORT", "Write one such as 127.0.0.1:3201, with no scheme. A whole URL goes in `url`."
        )
    backend = Backend(*host_port, slash + path)
    _parse_url(node, backend.build_url("http"))
    return backend


def read_remote_url(node: ConfigNode, allow_non_loopback: bool) -> str:
    scheme, host = _parse_url(node, node.as_text())
    if scheme == "http":
        require_loopback(node, host, allow_non_loopback)
    return scheme + node.as_text()[len(scheme) :]


def read_command_url(node: ConfigNode) -> str:
    """Read the URL of a server that lever starts and assigns a port to."""
    text = node.as_text()
    if not re.match(rf"[^/]+//[^/?#]+:{re.escape(PORT_PLACEHOLDER)}([/?]|$)", text):
        hint = f"Write one such as {get_default_url('http')}. For a fixed port, use `backend` instead."
        raise node.build_type_error(f"`{PORT_PLACEHOLDER}` as its port, since the tool has a `command`", hint)
    scheme, host = _parse_url(node, text.replace(PORT_PLACEHOLDER, "1"))
    if not is_loopback(host):
        raise node.build_type_error("a loopback host, since the tool has a `command`", "Write 127.0.0.1 as its host.")
    return scheme + text[len(scheme) :]


def require_loopback(node: ConfigNode, host: str, allow_non_loopback: bool) -> None:
    if not (is_loopback(host) or allow_non_loopback):
        raise node.build_error(
            f"`{node.key}` is plain http off loopback, so calls and credentials would cross the network unencrypted",
            "Give it an https `url`. On a network that you trust, say `allow_non_loopback: true`.",
        )


def _parse_url(node: ConfigNode, url: str) -> tuple[str, str]:
    """Return the scheme and host of `url`, or raise `ConfigError` if it is invalid or ambiguous."""
    if not _URL_TEXT.fullmatch(url):
        hint = "Percent-encode them, and write an international host name in its xn-- form."
        raise node.build_type_error("a URL with no space, backslash, control or non-ASCII character", hint)
    if AGENT_PLACEHOLDER in url or PORT_PLACEHOLDER in url:
        hint = (
            f"`{AGENT_PLACEHOLDER}` expands only in `command` and `env`, "
            f"and `{PORT_PLACEHOLDER}` only for a tool with a `command`."
        )
        raise node.build_type_error("a URL with no placeholder", hint)
    if "#" in url:
        raise node.build_type_error("a URL with no fragment", "Remove the `#` and what follows, or write it as %23.")
    try:
        parts = urlsplit(url)
        host, port = parts.hostname or "", parts.port
    except ValueError:
        raise node.build_type_error("a URL with a valid host and port") from None
    if parts.scheme not in ("http", "https"):
        raise node.build_type_error("a URL that starts with https:// or http://")
    if "@" in parts.netloc:
        raise node.build_type_error("a URL with no user name or password", "Send those in an `Authorization` header.")
    if port == 0 or not (parse_ip_address(host) or re.fullmatch(r"([a-z0-9_-]{1,63}(\.|$))+", host)):
        raise node.build_type_error("a URL with a valid host and port")
    return parts.scheme, host
