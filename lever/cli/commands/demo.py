"""`lever demo`."""

import contextlib
import signal
import sys
import tempfile
from pathlib import Path

import click

from lever.cli.demo import DemoEnvironment, run_demo
from lever.cli.output import print_line


@click.command()
def command() -> None:
    """Show the whole story on a temporary instance.

    Real processes, a real database and real certificates; all of them are gone afterwards.
    """
    for signal_number in (signal.SIGTERM, signal.SIGHUP):  # exit by an exception, so that the cleanup runs
        signal.signal(signal_number, lambda received_signal, _frame: sys.exit(128 + received_signal))
    print_line("lever lets agents use real tools by capability: they hold short-lived tokens, never a credential.")
    with contextlib.ExitStack() as cleanup:
        temporary_directory = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="lever-demo-"))
        run_demo(DemoEnvironment(Path(temporary_directory, "shop"), cleanup))
    print_line()
    print_line(
        "Every step went as described, and the temporary instance is gone. `lever init` makes one to keep.", bold=True
    )
