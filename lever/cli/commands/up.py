"""`lever up`."""

import click

from lever.cli import background
from lever.cli.confirmation import yes_option
from lever.cli.instance import Instance
from lever.cli.options import json_option, pass_instance
from lever.cli.output import print_json, print_stderr
from lever.cli.run_confirmation import confirm_ending_runs
from lever.cli.views.status import print_status


@click.command()
@yes_option
@json_option
@pass_instance
def command(instance: Instance, yes: bool, as_json: bool) -> None:
    """Start the broker in the background.

    Returns when each tool is ready or has failed, and shows which. A broker that is already up is left as it is.
    """
    if (status := background.get_settled_status(instance)) is None:
        confirm_ending_runs(instance, yes=yes)
        status = background.start_and_wait(instance)
    elif not as_json:
        print_stderr("The broker was already running. To apply edits to the config, run `lever reload`.")
    (print_json if as_json else print_status)(status)
