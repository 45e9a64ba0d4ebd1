"""`lever status`."""

import click

from lever.cli.instance import Instance
from lever.cli.options import json_option, pass_instance
from lever.cli.output import print_json
from lever.cli.views.status import print_status
from lever.net.admin_client import BrokerNotRunningError
from lever.protocol.admin.lifecycle import GET_STATUS, StatusRequest


@click.command()
@json_option
@pass_instance
def command(instance: Instance, as_json: bool) -> None:
    """Show the broker, its tools and its agents.

    Exits 1 if the broker is not running.
    """
    try:
        status = instance.send_request(GET_STATUS, StatusRequest())
    except BrokerNotRunningError:
        if as_json:
            print_json({"running": False, "tools": [], "models": [], "agents": []})
        raise
    if as_json:
        print_json({"running": True, **status})
    else:
        print_status(status)
