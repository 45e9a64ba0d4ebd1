"""`lever call`."""

import json
import os

import click

from lever.cli.completion import complete_tool_names
from lever.cli.instance import Instance
from lever.cli.options import json_option, pass_instance
from lever.cli.output import print_json, print_line, print_stderr
from lever.common.errors import LeverError
from lever.common.limits.config import MAX_DURATION_SECONDS
from lever.protocol.admin.calls import CALL_OP, CallRequest


@click.command()
@click.argument("tool", shell_complete=complete_tool_names)
@click.argument("op")
@click.argument("args", default="{}")
@click.option("-y", "--yes", is_flag=True, help="Do not ask before an op that is not labelled read-only.")
@json_option
@pass_instance
def command(instance: Instance, tool: str, op: str, args: str, yes: bool, as_json: bool) -> None:
    """Try an enabled op by hand.

    ARGS is a JSON object. The call needs no grant, keeps within `allowed_values`, and is audited as `_owner`. Exits 1
    on a refusal or an error.
    """
    request = CallRequest(tool=tool, op=op, arguments=args, confirmed=yes)
    # The broker ends the call at the tool's own timeout.
    response = instance.send_request(CALL_OP, request, MAX_DURATION_SECONDS)
    if response["needs_confirmation"]:
        _confirm_call(f"{tool}.{op} is labelled {response['label']}, so it may change something")
        request.confirmed = True
        response = instance.send_request(CALL_OP, request, MAX_DURATION_SECONDS)
    if as_json:
        print_json(json.loads(response["json"]))
    else:
        for line in response["text"].split("\n"):
            print_line(line)
    if not response["ok"]:
        raise click.exceptions.Exit(1)


def _confirm_call(warning: str) -> None:
    if not os.isatty(0):
        raise LeverError(f"{warning}, and there is no terminal to confirm on", "Add --yes to call it.")
    print_stderr(f"{warning}.")
    if not click.confirm("Call it?", err=True):
        raise LeverError("nothing was called")
