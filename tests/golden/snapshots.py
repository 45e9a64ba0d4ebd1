"""Compares a value with its committed snapshot. `make golden` rewrites the snapshots after an intended change."""

import json
import os
from pathlib import Path

SNAPSHOT_DIRECTORY = Path(__file__).with_name("snapshots")


def assert_matches_snapshot(file_name, actual):
    """Assert that `actual`, text or a JSON value, equals the content of `snapshots/<file_name>`."""
    path = SNAPSHOT_DIRECTORY / file_name
    text = actual if isinstance(actual, str) else json.dumps(actual, indent=1, sort_keys=True) + "\n"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        path.write_text(text)
    assert text == path.read_text(), f"{file_name} differs; if the change is intended, run `make golden`"


def flatten_json_fields(value, path=""):
    """Return the path of every field in a JSON value, with `[]` for the elements of an array."""
    if isinstance(value, dict) and value:
        return {field for key, item in value.items() for field in flatten_json_fields(item, f"{path}.{key}")}
    if isinstance(value, list) and value:
        return {field for item in value for field in flatten_json_fields(item, f"{path}[]")}
    return {path}
