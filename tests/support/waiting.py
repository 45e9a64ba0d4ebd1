"""Polling helpers that replace fixed sleeps."""

import subprocess
import time


def wait_until(condition, timeout_seconds=15.0):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"still {value!r} after {timeout_seconds} s")
        time.sleep(0.02)
    return value


def is_process_alive(pid):
    """Return whether the process is running. A zombie counts as exited."""
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return state[:1] not in ("", "Z")
