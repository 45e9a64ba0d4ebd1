"""`lever evidence`. It reads the store directly, so viewing works with the broker stopped or the config invalid."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click

from lever.cli.completion import complete_agent_names
from lever.cli.confirmation import require_confirmation, yes_option
from lever.cli.instance import Instance
from lever.cli.options import json_option, pass_instance
from lever.cli.output import format_count, print_line, print_stderr, print_table
from lever.common.errors import LeverError
from lever.common.files import write_atomic
from lever.protocol.admin.history import DELETE_EVIDENCE, REWIND_EVIDENCE, ConversationRequest
from lever.store.evidence.queries import find_conversation, iter_records, list_conversations


@click.command()
@click.argument("conversation", required=False)
@click.option("--agent", metavar="NAME", help="Only this agent's.", shell_complete=complete_agent_names)
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), metavar="FILE", help="Write JSON to FILE.")
@click.option("--rewind", is_flag=True, help="Make replays of the conversation start from the top.")
@click.option("--delete", is_flag=True, help="Delete the conversation's records.")
@yes_option
@json_option
@pass_instance
def command(
    instance: Instance,
    /,
    conversation: str | None,
    agent: str | None,
    out: Path | None,
    rewind: bool,
    delete: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """List recorded conversations, or show one.

    Calls are recorded under a grant with `record: true`. Those that named no conversation are under "". JSON is one
    object a line.
    """
    if rewind or delete:
        if conversation is None or rewind + delete + as_json + bool(out) > 1:
            raise click.UsageError("--rewind and --delete each take a CONVERSATION, and only --agent or --yes besides.")
        if delete:
            summary = find_conversation(instance.state_paths, conversation, agent)
            agent = summary["agent"]
            description = f"{format_count(summary['calls'], 'record')} of {agent} in the conversation {conversation!r}"
            require_confirmation("This deletes:", [description], yes=yes)
        _delete_or_rewind(instance, ConversationRequest(conversation=conversation, agent=agent), delete)
    elif conversation is None:
        summaries = list_conversations(instance.state_paths, agent)
        _export_json(summaries, out, yes) if as_json or out else _print_conversations(summaries)
    else:
        summary = find_conversation(instance.state_paths, conversation, agent)
        if summary["cut"]:
            print_stderr("The oldest records of this conversation were removed, by `evidence_keep` or `evidence_mb`.")
        stored_records = iter_records(instance.state_paths, summary["conversation"], summary["agent"])
        _export_json(stored_records, out, yes) if as_json or out else _print_records(stored_records)


def _delete_or_rewind(instance: Instance, request: ConversationRequest, delete: bool) -> None:
    response = instance.send_request(DELETE_EVIDENCE if delete else REWIND_EVIDENCE, request)
    if delete:
        print_line(f"Deleted {format_count(response['deleted'], 'record')} of {response['agent']}.")
    else:
        print_line(f"Replays by {response['agent']} start from the top again.")


def _print_conversations(summaries: list[dict[str, Any]]) -> None:
    if not summaries:
        print_stderr("No evidence is kept. Calls are recorded under a grant with `record: true`.")
        return
    rows = [
        (
            summary["conversation"] or '""',
            summary["agent"],
            summary["calls"],
            summary["bytes"],
            summary["last"],
            "cut" if summary["cut"] else "",
        )
        for summary in summaries
    ]
    print_table([("CONVERSATION", "AGENT", "CALLS", "BYTES", "LAST", ""), *rows])


def _print_records(stored_records: Iterable[dict[str, Any]]) -> None:
    for record in stored_records:
        turn = f" turn={record['turn']}" if record["turn"] else ""
        print_line(
            f"{record['time']}  {record['agent']}  {record['tool']}.{record['op']}  {record['outcome']}  "
            f"audit={record['audit']}{turn}"
        )
        print_line(f"  arguments: {record['arguments']}")
        if record["kind"]:
            print_line(f"  {record['kind']}: {record['answer']}")


def _export_json(objects: Iterable[dict[str, Any]], output_path: Path | None, yes: bool) -> None:
    lines: Iterator[str] = map(json.dumps, objects)
    if output_path is None:
        for line in lines:
            click.echo(line)
        return
    if output_path.exists() and not output_path.is_file():
        raise LeverError(f"{output_path} is not a regular file", "Name a file, or use --json to print.")
    if output_path.exists() and output_path.stat().st_size:
        require_confirmation("This overwrites:", [f"the file {output_path}"], yes=yes)
    try:
        write_atomic(output_path, (f"{line}\n".encode() for line in lines))
    except OSError as error:
        raise LeverError(f"cannot write {output_path}: {error.strerror}", "Choose another --out.") from None
    print_line(f"Wrote {output_path}.")
