"""Recognize the URL of an agent's gateway."""

import re

_URL = re.compile(r"http://127\.0\.0\.1:\d+/lever-[\w-]{43}/")


def contains_gateway_url(text: str) -> bool:
    return _URL.search(text) is not None


def is_gateway_url(url: str) -> bool:
    return _URL.match(url) is not None
