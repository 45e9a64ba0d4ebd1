"""Parse human-readable durations. The result is always finite and positive."""

import re
import sys

_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,9})?) ?([smhd]?)")


def parse_duration(raw_value: object) -> float:
    """Return the seconds in "90s", "15m", "1h", "7d" or a bare number of seconds."""
    duration_seconds: float = 0
    if isinstance(raw_value, str):
        if match := _DURATION.fullmatch(raw_value.strip().lower()):
            duration_seconds = float(match[1]) * _UNIT_SECONDS[match[2]]
    elif isinstance(raw_value, int | float) and not isinstance(raw_value, bool):
        duration_seconds = raw_value
    if not 0 < duration_seconds <= sys.float_info.max:
        raise ValueError(
            f"invalid duration {raw_value!r:.40}: expected a positive number with a unit, such as 90s, 15m, 1h or 7d"
        )
    return float(duration_seconds)
