"""`lever remove`."""

import click

from lever.cli.completion import complete_tool_names
from lever.cli.confirmation import yes_option
from lever.cli.instance import Instance
from lever.cli.options import json_option, pass_instance
from lever.cli.output import print_json, print_line
from lever.cli.views.tool_install import send_with_confirmation
from lever.common.limits.cli import SETTLE_TIMEOUT_SECONDS
from lever.protocol.admin.tool_install import REMOVE_TOOL, ToolRemoveRequest


@click.command()
@click.argument("tool", shell_complete=complete_tool_names)
@yes_option
@json_option
@pass_instance
def command(instance: Instance, tool: str, yes: bool, as_json: bool) -> None:
    """Remove a tool that `lever add` or `lever import` wrote.

    This also deletes its grants, overrides, approvals, login, install, sandbox homes and generated secrets.
    It asks before it deletes data, a secret or a login.
    """
    heading = f"Removing {tool} deletes:"
    response = send_with_confirmation(
        instance, REMOVE_TOOL, ToolRemoveRequest(tool=tool), SETTLE_TIMEOUT_SECONDS, heading, yes=yes
    )
    if as_json:
        print_json(response)
        return
    print_line(f"Removed {tool} and {response['file']}.")
    if response["secrets"]:
        print_line(f"  Deleted its secrets: {', '.join(response['secrets'])}")
