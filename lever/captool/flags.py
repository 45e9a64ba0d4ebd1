"""A tool's command-line flags."""

import argparse
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from lever.common.text import escape_control_characters

_SINGLE_DASH_FLAG = re.compile(r"-[a-z][a-z0-9_-]+(=.*)?", re.DOTALL)


class Flags(argparse.ArgumentParser):
    """An argument parser that reads `-flag` as `--flag`.

    It accepts no abbreviations, because the broker matches full flag names when it keeps paths out of the workspace.
    """

    def __init__(self, prog: str | None = None, description: str | None = None) -> None:
        super().__init__(prog=prog, description=description, allow_abbrev=False)

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        arguments = sys.argv[1:] if args is None else args
        return super().parse_known_args(
            [f"-{argument}" if _SINGLE_DASH_FLAG.fullmatch(argument) else argument for argument in arguments], namespace
        )

    def error(self, message: str) -> NoReturn:
        # The message goes last, because `lever status` shows the end of a tool's output.
        if self.description:
            print(self.description, file=sys.stderr)
        super().error(escape_control_characters(message))
