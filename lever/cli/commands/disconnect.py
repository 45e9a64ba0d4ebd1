"""`lever disconnect`."""

import click

from lever.cli.completion import complete_tool_names
from lever.cli.instance import Instance
from lever.cli.options import json_option, pass_instance
from lever.cli.output import print_json, print_line
from lever.protocol.admin.lifecycle import DISCONNECT_TOOL
from lever.protocol.admin.method import ToolRequest


@click.command()
@click.argument("tool", shell_complete=complete_tool_names)
@json_option
@pass_instance
def command(instance: Instance, tool: str, as_json: bool) -> None:
    """Stop TOOL until `lever connect`, or until the broker starts again. Calls to it are refused meanwhile."""
    status = instance.send_request(DISCONNECT_TOOL, ToolRequest(tool=tool))
    if as_json:
        print_json(status)
    else:
        print_line(f"{tool} is stopped. `lever connect {tool}` starts it again.")
