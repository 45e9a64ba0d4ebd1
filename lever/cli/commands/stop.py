"""`lever stop`. It needs no broker."""

import click

from lever.cli.instance import Instance
from lever.cli.options import pass_instance
from lever.cli.output import print_line
from lever.store.run_history import RunHistory
from lever.store.running_jails import JailRegistry


@click.command()
@click.argument("run_id", metavar="RUN")
@pass_instance
def command(instance: Instance, run_id: str) -> None:
    """End RUN, and wait until it has ended.

    Its command gets SIGTERM, and the whole jail gets SIGKILL 5 seconds later. RUN may be a unique prefix of the id.
    """
    history = RunHistory(instance.state_paths)
    record = history.find_record(run_id)
    if not history.get_directory(record.id).is_active():
        print_line(f"Run {record.id} had already ended.")
    elif JailRegistry(instance.state_paths).stop_run(record.id):
        print_line(f"Stopped run {record.id}.")
    else:
        print_line(f"Killed the jail of run {record.id}. Its `lever run` is suspended or busy, and has yet to exit.")
