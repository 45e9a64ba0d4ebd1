"""`lever revoke`."""

import click

from lever.cli.completion import complete_agent_names
from lever.cli.instance import Instance
from lever.cli.options import json_option, pass_instance
from lever.cli.output import print_json, print_line
from lever.common.file_locks import wait_until
from lever.common.limits.runs import STOP_TIMEOUT_SECONDS
from lever.protocol.admin.agents import REVOKE_ACCESS, RevokeRequest
from lever.store.run_history import RunHistory, RunRecord


@click.command()
@click.argument("agent", required=False, shell_complete=complete_agent_names)
@click.option("--token", metavar="ID", help="Revoke one token, by the id that `lever audit` shows. Its grant stands.")
@click.option("--all", "revoke_all", is_flag=True, help="Revoke every agent.")
@json_option
@pass_instance
def command(instance: Instance, agent: str | None, token: str | None, revoke_all: bool, as_json: bool) -> None:
    """Cut off AGENT, one token or every agent, now.

    A revoked agent stays out, also after a restart, until you run `lever ticket` for it. Its runs are ended,
    and its delegations are revoked. Works with the broker up or down.
    """
    if bool(agent) + bool(token) + revoke_all != 1:
        raise click.UsageError("Give exactly one of AGENT, --token ID and --all.")
    history = RunHistory(instance.state_paths)
    active_runs = [record for record in history.list_records(active_only=True) if revoke_all or record.agent == agent]
    response = instance.send_request(
        REVOKE_ACCESS, RevokeRequest(agent=agent or None, token=token or None, all=revoke_all)
    )
    ended_runs = _wait_for_ended_runs(history, active_runs)
    if as_json:
        print_json(response)
    else:
        print_line(response["message"], color=None if response.get("known", True) else "yellow")
        for record in ended_runs:
            print_line(f"Ended run {record.id} of {record.agent}.")


def _wait_for_ended_runs(history: RunHistory, records: list[RunRecord]) -> list[RunRecord]:
    """Return those of `records` whose jail was killed, once `lever ps` no longer lists them."""
    ended_runs = [record for record in records if history.get_directory(record.id).load_stop_reason()]
    directories = [history.get_directory(record.id) for record in ended_runs]
    wait_until(lambda: not any(directory.is_active() for directory in directories), STOP_TIMEOUT_SECONDS)
    return ended_runs
