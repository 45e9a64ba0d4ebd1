"""What a run's recorder scans. It is a module of its own, so that `lever run` imports none of the scanner."""

import json
from pathlib import Path
from typing import NamedTuple

_SETTINGS_FILE = "snapshot-settings.json"


class RecorderSettings(NamedTuple):
    git_program: str
    state_directory: str
    agent_directory: str  # selects the repository
    scanned_directory: str  # differs in a worktree run
    excluded: list[str]


def save_settings(run_directory: Path, settings: RecorderSettings) -> None:
    (run_directory / _SETTINGS_FILE).write_text(json.dumps(settings))


def load_settings(run_directory: Path) -> RecorderSettings:
    return RecorderSettings(*json.loads((run_directory / _SETTINGS_FILE).read_bytes()))
