"""A plain HTTP client of the console."""

import contextlib
import http.client
import json
import re
from types import SimpleNamespace
from urllib.parse import urlsplit


def send_http_request(port, method, path, headers=(), body=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request(method, path, body, dict(headers))
        response = connection.getresponse()
        text, response_headers = response.read().decode(), dict(response.getheaders())
    parsed = json.loads(text) if text and "json" in response_headers["content-type"] else None
    return SimpleNamespace(status=response.status, headers=response_headers, text=text, json=parsed)


class ConsoleClient:
    """The session that a link starts."""

    def __init__(self, link):
        self.port = urlsplit(link).port
        page = send_http_request(self.port, "GET", urlsplit(link).path).text
        self.token = re.search('name="lever-session" content="(.+?)"', page)[1]

    def send_request(self, admin_method, body=None, headers=()):
        headers = {"Authorization": f"Bearer {self.token}", **dict(headers)}
        return send_http_request(
            self.port, "POST", f"/api/{admin_method}", headers, json.dumps({} if body is None else body)
        )

    def get_versions(self, last_versions=None):
        return self.send_request("changes", {"seen": last_versions}).json["versions"]
