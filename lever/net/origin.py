"""The Host and Origin checks that keep web pages away from lever's servers."""

from lever.net.http_headers import Headers


def has_origin_header(headers: Headers) -> bool:
    """Return whether a web page sent the request. A server that has no pages refuses all such requests."""
    return b"origin" in headers


class LoopbackOriginPolicy:
    """Accepts only same-origin and non-browser requests to the HTTP server at 127.0.0.1:`port`."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._hosts = (b"127.0.0.1:%d" % port, b"localhost:%d" % port)

    def find_violation(self, headers: Headers, *, allow_navigation: bool = False) -> str | None:
        """Return why the request must be refused, or None. The message quotes no header value.

        Args:
            allow_navigation: Also accept a top-level navigation from another site.
        """
        host = headers.get(b"host", b"").lower()
        if host not in self._hosts:  # any other name could resolve to loopback through DNS rebinding
            return f"the Host header is neither 127.0.0.1:{self._port} nor localhost:{self._port}"
        if has_origin_header(headers) and headers[b"origin"] != b"http://" + host:
            return "the Origin header is not this server's origin"
        # Browsers omit Origin from navigations and from GET requests for images, scripts and frames.
        if headers.get(b"sec-fetch-site", b"none") in (b"none", b"same-origin"):
            return None
        if allow_navigation and headers.get(b"sec-fetch-dest") == b"document":
            return None
        return "the Sec-Fetch-Site header shows a request from another origin"
