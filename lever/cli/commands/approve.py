"""`lever approve`."""

import sys

import click

from lever.cli.completion import complete_tool_names
from lever.cli.instance import Instance
from lever.cli.options import pass_instance
from lever.cli.output import format_count, print_line
from lever.cli.views.catalog import print_change
from lever.common.errors import LeverError
from lever.common.limits.cli import SETTLE_TIMEOUT_SECONDS
from lever.protocol.admin.catalog import (
    APPROVE_DEFINITIONS,
    REVIEW_DEFINITIONS,
    WITHDRAW_APPROVAL,
    ApproveRequest,
    ReviewRequest,
    WithdrawRequest,
)


@click.command()
@click.argument("tool", shell_complete=complete_tool_names)
@click.argument("op", required=False)
@click.option("--yes", is_flag=True, help="Do not ask.")
@click.option("--read-only", is_flag=True, help="Approve ops that are labelled read-only for read-only agents.")
@click.option("--withdraw", is_flag=True, help="With --read-only: take that approval back.")
@pass_instance
def command(instance: Instance, tool: str, op: str | None, yes: bool, read_only: bool, withdraw: bool) -> None:
    """Show the new and changed definitions of TOOL, or of one OP, and approve them.

    Only what was shown is approved. If the server changes it again meanwhile, nothing is.
    """
    if withdraw:
        if not read_only:
            raise click.UsageError("--withdraw goes with --read-only. To take an op from all, use `lever disable`.")
        ops = instance.send_request(WITHDRAW_APPROVAL, WithdrawRequest(tool=tool, op=op))["withdrawn"]
        print_line(f"Withdrawn from read-only agents: {', '.join(ops) or 'nothing'}.")
        return
    changes = instance.send_request(
        REVIEW_DEFINITIONS, ReviewRequest(tool=tool, read_only=read_only, op=op), SETTLE_TIMEOUT_SECONDS
    )["changes"]
    scope = " for read-only agents" if read_only else ""
    if not changes:
        print_line(f"Nothing awaits approval{scope}.")
        return
    for change in changes:
        print_change(change)
    subject = f"{format_count(len(changes), 'definition')} of {tool}{scope}"
    if not yes and not (sys.stdin and sys.stdin.isatty()):
        raise LeverError("there is no terminal to ask on, so nothing was approved", "To approve it, add --yes.")
    if not yes and not click.confirm(f"Approve {subject}?", err=True):
        raise LeverError("nothing was approved")
    instance.send_request(
        APPROVE_DEFINITIONS,
        ApproveRequest(tool=tool, read_only=read_only, digests=[change["digest"] for change in changes]),
        SETTLE_TIMEOUT_SECONDS,
    )
    print_line(f"Approved {subject}.")
