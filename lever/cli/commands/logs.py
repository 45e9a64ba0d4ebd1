"""`lever logs`. It reads the files directly, so it works whether or not the broker is running."""

import sys
from collections.abc import Iterator

import click

from lever.cli.completion import complete_tool_names
from lever.cli.instance import Instance
from lever.cli.options import follow_option, json_option, pass_instance_or_host
from lever.cli.output import print_json, print_line, print_stderr
from lever.common.errors import LeverError
from lever.common.limits.cli import DEFAULT_DISPLAYED_LINES
from lever.common.log_tail import tail_log
from lever.config import load_tools
from lever.store.run_history import RunDirectory, RunHistory


@click.command()
@click.argument("tool", required=False, shell_complete=complete_tool_names)
@click.option("--run", "run_id", metavar="RUN", help="Show the output of this detached run.")
@click.option(
    "-n",
    "--lines",
    type=click.IntRange(0, sys.maxsize),
    metavar="N",
    help=f"Only the last N lines.  [default: {DEFAULT_DISPLAYED_LINES}; with --run, all]",
)
@follow_option
@json_option
@pass_instance_or_host
def command(
    instance: Instance, tool: str | None, *, run_id: str | None, lines: int | None, follow: bool, as_json: bool
) -> None:
    """Show a tool's log, the broker's own, or a detached run's output.

    With --json, each line is an object with the keys `tool` (or `run`) and `line`. --follow ends when a run does.
    """
    if run_id is None:
        source = {"tool": tool or "lever"}
        log_lines = _tail_tool_log(
            instance, tool or "lever", DEFAULT_DISPLAYED_LINES if lines is None else lines, follow
        )
    elif tool is None:
        history = RunHistory(instance.state_paths)
        source = {"run": history.find_record(run_id).id}
        log_lines = _tail_run_log(history.get_directory(source["run"]), sys.maxsize if lines is None else lines, follow)
    else:
        raise click.UsageError("Give TOOL or --run, not both.")
    for line in log_lines:
        if as_json:
            print_json({**source, "line": line})
        else:
            print_line(line)


def _tail_run_log(directory: RunDirectory, line_count: int, follow: bool) -> Iterator[str]:
    if not directory.log_path.exists():
        raise LeverError(f"run {directory.path.name} has no log", "Only `lever run --detach` writes one.")
    return tail_log(directory.log_path, line_count, follow=follow, is_writer_active=directory.is_active)


def _tail_tool_log(instance: Instance, tool: str, line_count: int, follow: bool) -> Iterator[str]:
    if tool not in {path.stem for path in instance.state_paths.logs.glob("*.log")}:
        known_names = ["lever", *load_tools(instance.config_path)]
        if tool not in known_names:
            raise LeverError(f"there is no tool named {tool}", f"Name one of: {', '.join(known_names)}.")
        print_stderr(f"{tool} has logged nothing yet.")
    return tail_log(instance.state_paths.get_log_path(tool), line_count, follow=follow)
