"""`lever ticket`."""

import json
import shlex
import tempfile
from pathlib import Path

import click

from lever.cli.completion import complete_agent_names
from lever.cli.confirmation import require_confirmation, yes_option
from lever.cli.instance import Instance
from lever.cli.options import json_option, pass_instance
from lever.cli.output import print_json, print_line
from lever.common.errors import LeverError
from lever.common.files import write_atomic
from lever.common.limits.cli import TICKET_FREE_SPACE_BYTES
from lever.protocol.admin.agents import ISSUE_TICKET, TicketRequest

_OUTPUT_HINT = "Give --out the name of a file in a directory that you can write."


@click.command()
@click.argument("agent", shell_complete=complete_agent_names)
@click.option("--out", required=True, type=click.Path(path_type=Path), metavar="FILE", help="Where to write it.")
@yes_option
@json_option
@pass_instance
def command(instance: Instance, agent: str, out: Path, yes: bool, as_json: bool) -> None:
    """Write a one-use enrolment ticket for AGENT.

    The ticket holds the broker's address, its CA and a secret; only you can read the file. Lifting a revocation of
    AGENT, or overwriting a file that is not a ticket, needs confirmation. Works with the broker up or down.
    """
    _check_writable(out)
    consequences = [f"overwrites {out}, which is not a ticket"] if _holds_other_data(out) else []
    ticket = instance.send_request(ISSUE_TICKET, TicketRequest(agent=agent, dry_run=bool(consequences)))
    while "secret" not in ticket:
        consequences += [f"lifts the revocation of {agent}"] if ticket["revoked"] else []
        require_confirmation("This ticket:", consequences, yes=yes)
        ticket, consequences = (
            instance.send_request(ISSUE_TICKET, TicketRequest(agent=agent, readmit=ticket["revoked"])),
            [],
        )
    write_atomic(out, json.dumps(ticket, indent=2).encode() + b"\n")
    if as_json:
        print_json({"agent": agent, "ticket": str(out.absolute())})
    else:
        print_line(f"Wrote a one-use ticket for {agent}. Where the agent runs, enrol it with:")
        print_line(f"  lever-agent boot --ticket {shlex.quote(str(out))}")


def _holds_other_data(out: Path) -> bool:
    """Return whether `out` has content other than a ticket, which can be issued again at no loss."""
    if not out.exists() or not out.stat().st_size:
        return False
    from lever.auth.pki.ticket import Ticket  # imports `ssl`, which is slow

    try:
        with out.open("rb") as file:
            Ticket.load(file.read(TICKET_FREE_SPACE_BYTES))
    except (LeverError, OSError):
        return True
    return False


def _check_writable(output_path: Path) -> None:
    """Check that `output_path` is writable before issuing a ticket, because issuing one lifts a revocation."""
    try:
        if output_path.exists() and not output_path.is_file():
            raise LeverError(f"{output_path} is not a regular file; no ticket was issued", _OUTPUT_HINT)
        with tempfile.TemporaryFile(dir=output_path.parent) as probe:
            probe.write(bytes(TICKET_FREE_SPACE_BYTES))
    except OSError as error:
        raise LeverError(f"cannot write {output_path}: {error.strerror}; no ticket was issued", _OUTPUT_HINT) from None
