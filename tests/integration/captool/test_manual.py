"""The example in docs/writing-a-tool.md works as printed."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from lever.config import load_config

PAGE = Path(__file__).parents[3] / "docs" / "writing-a-tool.md"


@pytest.fixture
def example_directory(tmp_path):
    blocks = re.findall(r"```\w+\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    for name, block in zip(["notes.py", "lever.yaml", "test_notes.py"], blocks, strict=True):
        (tmp_path / name).write_text(block)
    return tmp_path


def test_the_example_passes_its_own_tests(example_directory, monkeypatch):
    monkeypatch.syspath_prepend(example_directory)
    tests = [
        test for name, test in runpy.run_path(example_directory / "test_notes.py").items() if name.startswith("test_")
    ]
    del sys.modules["notes"]
    assert len(tests) == 2
    for test in tests:
        test()


def test_the_example_config_loads(example_directory):
    assert load_config(example_directory / "lever.yaml").tools["notes"].transport == "captool"


def test_manual_start_prints_usage(example_directory):
    result = subprocess.run(
        [sys.executable, example_directory / "notes.py"], capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 1
    assert "notes is a lever tool, with the ops: save, recall" in result.stderr
    assert "lever.yaml" in result.stderr
