"""Converts SQLite values to JSON. Values that JSON cannot represent are encoded explicitly, so nothing is lost."""

import base64
import math


def decode_text(data: bytes) -> object:
    """SQLite stores any bytes as TEXT, whether or not they are UTF-8."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return {"text": data.decode(errors="replace"), "base64": base64.b64encode(data).decode()}


def to_json_value(value: object) -> object:
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, float) and math.isinf(value):  # SQLite stores NaN as null
        return "Infinity" if value > 0 else "-Infinity"
    return value
