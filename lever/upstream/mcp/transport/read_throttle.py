"""Read a flood of lines in batches, so that it slows the sending server and not the broker."""

import asyncio
import re

from lever.common.limits.upstream import READ_BATCH_DELAY_SECONDS, READ_BATCH_MAX_LINES
from lever.net.http_client import HttpResponse

_BATCH_PATTERN = re.compile(rb"(?:[^\n]*+\n){%d}" % READ_BATCH_MAX_LINES)


def split_into_batches(data: bytes, expected_lines: int = 0) -> list[bytes]:
    """Split `data` into batches, in reverse order. Return one batch unless it has many more lines than
    `expected_lines`.
    """
    if (
        len(data) <= READ_BATCH_MAX_LINES
        or len(data.split(b"\n", READ_BATCH_MAX_LINES + expected_lines)) <= READ_BATCH_MAX_LINES + expected_lines
    ):
        return [data]
    batches, start = [], 0
    while match := _BATCH_PATTERN.match(data, start):
        batches.append(match[0])
        start = match.end()
    return [batch for batch in (data[start:], *reversed(batches)) if batch]


class ThrottledBodyReader:
    """Reads a response body one batch at a time."""

    def __init__(self, response: HttpResponse) -> None:
        self._response = response
        self._batches: list[bytes] = []

    async def read_chunk(self) -> bytes:
        if self._batches:
            await asyncio.sleep(READ_BATCH_DELAY_SECONDS)
        else:
            self._batches = split_into_batches(await self._response.read_chunk())
        return self._batches.pop()
