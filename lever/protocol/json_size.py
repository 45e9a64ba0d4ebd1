"""Count JSON values without parsing them, since a parsed value uses far more memory than its text."""

from lever.common.limits.net import MAX_MESSAGE_VALUES

_UNCOUNTED = bytes(set(range(256)) - set(b'",[{'))


def has_too_many_values(data: bytes) -> bool:
    """Return whether `data` exceeds `MAX_MESSAGE_VALUES`. Each value takes at least a byte, so short input is not
    counted.
    """
    return len(data) > MAX_MESSAGE_VALUES and count_values(data) > MAX_MESSAGE_VALUES


def count_values(data: bytes) -> int:
    """Return an upper bound on the values in `data`, which exceeds `MAX_MESSAGE_VALUES` only if the message does.

    Every value but the first follows a comma or an opening bracket, so an empty array or object counts twice.
    """
    delimiters = data.translate(None, _UNCOUNTED)
    # so few that those in strings may count too
    if len(delimiters) * 64 < len(data) and len(delimiters) < MAX_MESSAGE_VALUES:
        return 1 + len(delimiters)
    if b"\\" in data:
        delimiters = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _UNCOUNTED)
    # a value is at most one string, and has one key
    if (string_count := delimiters.count(b'"') // 2) > 2 * MAX_MESSAGE_VALUES:
        return string_count
    return 1 + sum(map(len, delimiters.replace(b'""', b"").split(b'"')[::2]))
