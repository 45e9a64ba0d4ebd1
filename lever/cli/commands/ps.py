"""`lever ps`. It reads the run history directly, so it works whether or not the broker is running."""

import time
from typing import Any

import click

from lever.cli.instance import Instance
from lever.cli.options import json_option, pass_instance
from lever.cli.output import print_json, print_stderr, print_table
from lever.cli.views.runs import format_duration
from lever.store.run_history import RunHistory, RunRecord

_COMMAND_COLUMN_CHARS = 60


@click.command()
@click.option("-a", "--all", "include_finished", is_flag=True, help="Also list finished runs.")
@json_option
@pass_instance
def command(instance: Instance, include_finished: bool, as_json: bool) -> None:
    """List the active runs, newest first."""
    history = RunHistory(instance.state_paths)
    runs = [_describe_run(history, record) for record in history.list_records(active_only=not include_finished)]
    if as_json:
        print_json({"runs": runs})
    elif runs:
        print_table([("RUN", "AGENT", "STATE", "STATUS", "STARTED", "TIME", "COMMAND"), *map(_format_row, runs)])
    else:
        print_stderr("No runs yet." if include_finished else "No active runs. --all lists finished ones.")


def _describe_run(history: RunHistory, record: RunRecord) -> dict[str, Any]:
    directory = history.get_directory(record.id)
    if directory.is_active():
        state, exit_status, end_time = "running", None, time.time()
    else:
        record = directory.load_record() or record  # it may have ended since it was listed
        exit_status, end_time = record.exit_status, record.ended or directory.get_modified_time()
        state = "stopped" if directory.load_stop_reason() else "interrupted" if exit_status is None else "exited"
    return {
        "id": record.id,
        "agent": record.agent,
        "command": record.command,
        "state": state,
        "exit_status": exit_status,
        "started": record.started,
        "seconds": round(max(end_time - record.started, 0), 3),
    }


def _format_row(run: dict[str, Any]) -> tuple[object, ...]:
    started = time.strftime("%Y-%m-%d %H:%M", time.localtime(run["started"]))
    text = run["command"]
    text = text if len(text) <= _COMMAND_COLUMN_CHARS else f"{text[: _COMMAND_COLUMN_CHARS - 3]}..."
    return run["id"], run["agent"], run["state"], run["exit_status"], started, format_duration(run["seconds"]), text
