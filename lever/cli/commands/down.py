"""`lever down`."""

import click

from lever.cli import background
from lever.cli.instance import Instance
from lever.cli.options import pass_instance
from lever.cli.output import print_line
from lever.store.run_history import RunHistory


@click.command()
@pass_instance
def command(instance: Instance) -> None:
    """Stop the broker and its tools, and wait until they are gone.

    Active runs go on without the broker, and are named.
    """
    print_line("The broker has stopped." if background.stop_broker(instance) else "The broker was not running.")
    for record in RunHistory(instance.state_paths).list_records(active_only=True):
        print_line(f"Run {record.id} of {record.agent} goes on without it. `lever stop {record.id}` ends it.")
