"""`lever wait`. It needs no broker."""

import os

import click

from lever.cli.instance import Instance
from lever.cli.options import pass_instance
from lever.cli.output import print_stderr
from lever.cli.views.runs import print_run_summary
from lever.common.errors import LeverError
from lever.store.run_history import RunHistory


@click.command()
@click.argument("run_id", metavar="RUN")
@pass_instance
def command(instance: Instance, run_id: str) -> None:
    """Wait until RUN has ended, and exit with its status.

    RUN may be a unique prefix of the id. A run that has already ended returns at once.
    """
    history = RunHistory(instance.state_paths)
    directory = history.get_directory(history.find_record(run_id).id)
    directory.wait_until_finished()
    record = history.find_record(directory.path.name)
    if record.exit_status is None:
        hint = f"`lever diff {record.id}` shows what it changed."
        if record.is_worktree:
            hint += f" Its clone is kept in {directory.worktree_directory}."
        raise LeverError(f"run {record.id} has no exit status, because its `lever run` was killed", hint)
    if record.error:
        print_stderr(f"lever: {record.error}")
    print_run_summary(record, is_requested=os.isatty(2))
    raise click.exceptions.Exit(record.exit_status)
