"""Exponential backoff."""

_MAX_EXPONENT = 32  # prevents a float overflow after a long run of failures


def get_backoff_delay(failure_count: int, initial_seconds: float, max_seconds: float) -> float:
    """Return `initial_seconds` doubled `failure_count` times, up to `max_seconds`."""
    return min(initial_seconds * (1 << min(failure_count, _MAX_EXPONENT)), max_seconds)
