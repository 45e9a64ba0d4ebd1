"""`lever test`."""

import click

from lever.cli.completion import complete_tool_names
from lever.cli.instance import Instance
from lever.cli.options import json_option, pass_instance
from lever.cli.output import print_json, print_line
from lever.cli.views.tool_install import print_probe_report
from lever.common.limits.cli import SETTLE_TIMEOUT_SECONDS
from lever.protocol.admin.method import ToolRequest
from lever.protocol.admin.tool_install import TEST_TOOL


@click.command()
@click.argument("tool", shell_complete=complete_tool_names)
@json_option
@pass_instance
def command(instance: Instance, tool: str, as_json: bool) -> None:
    """Start TOOL afresh for a moment, and list its ops. No op is called."""
    report = instance.send_request(TEST_TOOL, ToolRequest(tool=tool), SETTLE_TIMEOUT_SECONDS)
    if as_json:
        print_json(report)
    else:
        print_line(f"{tool} answers.")
        print_probe_report(report)
