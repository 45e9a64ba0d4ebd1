"""`lever reload`."""

import click

from lever.cli.confirmation import yes_option
from lever.cli.instance import Instance
from lever.cli.options import json_option, pass_instance
from lever.cli.output import print_json, print_line
from lever.cli.run_confirmation import confirm_ending_runs
from lever.common.limits.cli import SETTLE_TIMEOUT_SECONDS
from lever.protocol.admin.config import RELOAD_CONFIG
from lever.protocol.admin.method import EmptyRequest


@click.command()
@yes_option
@json_option
@pass_instance
def command(instance: Instance, yes: bool, as_json: bool) -> None:
    """Apply config edits to the running broker.

    Only the tools that changed are restarted, and no call is dropped. An invalid config changes nothing. It asks
    first if the edits end an active run, as a new worker ends the manager's.
    """
    confirm_ending_runs(instance, yes=yes)
    response = instance.send_request(RELOAD_CONFIG, EmptyRequest(), SETTLE_TIMEOUT_SECONDS)
    if as_json:
        print_json(response)
        return
    print_line("Reloaded:" if response["changes"] else "Reloaded; nothing changed.")
    for change in response["changes"]:
        print_line(f"  {change}")
