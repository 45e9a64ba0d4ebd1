"""The confirmation that precedes every command that deletes data or loosens a restriction."""

import sys
from collections.abc import Sequence

import click

from lever.cli.output import print_stderr
from lever.common.errors import LeverError

yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask for confirmation.")


def require_confirmation(heading: str, consequences: Sequence[str], *, yes: bool) -> None:
    """Print `heading` and `consequences` on standard error, and return only if the owner accepts them.

    With no `consequences` there is nothing to confirm. With `yes` they are printed and no question is asked.

    Raises:
        LeverError: The owner declined, or standard input is not a terminal.
    """
    if not consequences:
        return
    print_stderr(heading)
    for consequence in consequences:
        print_stderr(f"  - {' '.join(consequence.splitlines())}")
    if yes:
        return
    if sys.stdin is None or not sys.stdin.isatty():
        raise LeverError("nothing was changed: there is no terminal to confirm on", "Add --yes to confirm.")
    if not click.confirm("Continue?", err=True):
        raise LeverError("nothing was changed")
