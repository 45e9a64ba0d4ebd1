"""Derives the byte patterns that the masker searches for from a credential, and classifies the credential."""

import base64
import re
from collections.abc import Iterator
from dataclasses import dataclass

from lever.common.limits.secrets import (
    MIN_MASKED_CHARS,
    MIN_MASKED_LINE_CHARS,
    SHORTEST_STRONG_CHARS,
    SHORTEST_STRONG_PHRASE_CHARS,
)
from lever.common.masking.escapes import UNRESERVED_RUN, decode_layers

# A password such as "result" must not take the protocol apart, and masking it there would only give it away.
_PROTOCOL_KEYWORDS = """
    jsonrpc method params result message protocolVersion supportedVersions capabilities serverInfo instructions
    experimental extensions listChanged description annotations inputSchema outputSchema additionalProperties
    properties required default object string number integer boolean arguments structuredContent contents isError
    mimeType resource_link resourceTemplates uriTemplate messages assistant nextCursor resultType complete
    input_required inputRequests requestState requestedSchema requestId progressToken reason logger values hasMore
    cacheScope private public readOnlyHint destructiveHint idempotentHint openWorldHint roots/list completion
    elicitation/create sampling/createMessage notifications/cancelled notifications/progress notifications/message
    notifications/tools/list_changed notifications/prompts/list_changed notifications/resources/list_changed
    notifications/resources/updated notifications/subscriptions/acknowledged io.modelcontextprotocol/subscriptionId
    2024-11-05 2025-03-26 2025-06-18 2025-11-25 2026-07-28
"""
AUTH_SCHEME = re.compile(
    r"(?:bearer|basic|token|api-?key|key|bot|ssws|oauth|splunk|geniekey|dsn) +(?=\S)", re.IGNORECASE
)
_PEM_BOUNDARY = re.compile(r"-----(BEGIN|END) [A-Z0-9 ]+-----")
# Words with an optional number, or a number: `postgres`, `Password1!`, `my_db_2024`, `12345678`.
_PHRASE = re.compile(r"(?:(?:[A-Z]?[a-z]{2,}+|[A-Z]{2,}+)[-_. ]?)++[0-9]{0,6}!?|[0-9]{1,15}")
_ALPHANUMERIC_RUN = re.compile(rb"[0-9A-Za-z]+")
_URL_SAFE_ALPHABET = bytes.maketrans(b"+/", b"-_")
_ANCHOR_BYTES = 16
_SPLIT_ANCHOR_BYTES = 6  # a shorter anchor occurs by chance in base64 data


@dataclass(frozen=True, slots=True)
class Pattern:
    """One spelling of a credential. A message that contains it, however escaped, contains one of `anchors`."""

    data: bytes
    anchors: tuple[bytes, ...]


def is_maskable(value: str) -> bool:
    """Return whether `value` can be masked without corrupting messages that do not contain it."""
    return len(value) >= MIN_MASKED_CHARS and not any(value in keyword for keyword in _PROTOCOL_KEYWORDS.split())


def is_weak(value: str) -> bool:
    """Return whether `value` is likely to occur in unrelated text, as `postgres` and `admin123` are."""
    return len(value) < (SHORTEST_STRONG_PHRASE_CHARS if _PHRASE.fullmatch(value) else SHORTEST_STRONG_CHARS)


def may_occur_in_name(value: str) -> bool:
    """Return whether `value` could be part of an identifier by coincidence."""
    return is_weak(value) or _PHRASE.fullmatch(value) is not None


def split_credential(value: str) -> set[str]:
    """Return `value` and each part of it that is a credential by itself, where it is maskable."""
    value = value.strip()
    parts = {value}
    if scheme := AUTH_SCHEME.match(value):
        parts.add(value[scheme.end() :])
    for line in map(str.strip, value.splitlines()):
        if len(line) >= MIN_MASKED_LINE_CHARS and not _PEM_BOUNDARY.fullmatch(line):
            parts.add(line)
    return set(filter(is_maskable, parts))


def build_patterns(value: str) -> Iterator[Pattern]:
    """Yield `value` as text, in hex, and in base64 at each of the three alignments."""
    data = value.encode()
    # A value that contains an escape sequence is decoded along with the message around it.
    for spelling in {data, data.replace(b" ", b"+"), *(layer.data for layer in decode_layers(data))}:
        if is_maskable(spelling.decode(errors="replace")):
            # The end of the run, because keys of one provider share a prefix.
            yield Pattern(spelling, (_find_longest_run(UNRESERVED_RUN, spelling)[-_ANCHOR_BYTES:],))
    for digits in {data.hex().encode(), data.hex().upper().encode()}:
        yield Pattern(digits, _choose_wrapped_anchors(digits))
    for offset in range(3):
        # The first and last characters also depend on the neighbouring bytes; `core` does not.
        start, end = (offset * 8 + 5) // 6, (offset + len(data)) * 8 // 6
        padded = base64.b64encode(bytes(offset) + data)
        core = padded[start:end]
        anchors = _choose_wrapped_anchors(core)
        for spelling in {core, padded[start:], padded[start:].rstrip(b"=")}:
            yield Pattern(spelling, anchors)
            yield Pattern(spelling.translate(_URL_SAFE_ALPHABET), anchors)


def _choose_wrapped_anchors(encoded: bytes) -> tuple[bytes, ...]:
    """Return two nearby, disjoint anchors where possible: a line break in wrapped output can split only one."""
    tail = encoded[-3 * _ANCHOR_BYTES :]
    halves = tail[: len(tail) // 2], tail[len(tail) // 2 :]
    anchors = tuple(_find_longest_run(_ALPHANUMERIC_RUN, half)[-_ANCHOR_BYTES:] for half in halves)
    if min(map(len, anchors)) >= _SPLIT_ANCHOR_BYTES:
        return anchors
    return (_find_longest_run(_ALPHANUMERIC_RUN, encoded)[-_ANCHOR_BYTES:],)


def _find_longest_run(run: re.Pattern[bytes], data: bytes) -> bytes:
    longest: bytes = max(run.findall(data), key=len, default=b"")
    return longest
