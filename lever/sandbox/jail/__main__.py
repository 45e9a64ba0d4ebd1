"""`python -m lever.sandbox.jail STATE AGENT COMMAND...`: `lever run` as a child process of the broker."""

import sys
from pathlib import Path

from lever.common.errors import LeverError, format_error_line
from lever.sandbox.jail.foreground import run_in_foreground
from lever.store.state_paths import StatePaths

if __name__ == "__main__":
    try:
        sys.exit(run_in_foreground(StatePaths(Path(sys.argv[1])), sys.argv[2], sys.argv[3:]))
    except LeverError as error:
        sys.exit(f"lever: {format_error_line(error)}")
