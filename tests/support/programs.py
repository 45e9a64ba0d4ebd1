"""Programs that tests need and that a user's machine may lack."""

import os
import shutil

import pytest


def require_program(name):
    """Return the program's path. Without it the test is skipped, except in CI, where it fails."""
    if path := shutil.which(name):
        return path
    return report_missing_program(f"{name} is not installed")


def report_missing_program(reason):
    """Skip the test because a dependency is missing on this machine. In CI, fail it."""
    if os.environ.get("CI"):
        pytest.fail(f"{reason}; see .ci/run")
    pytest.skip(reason)
