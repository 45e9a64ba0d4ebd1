"""`lever route`."""

import codecs
import sys
from collections.abc import Mapping
from typing import Any

import click

from lever.cli.completion import complete_agent_names
from lever.cli.instance import Instance
from lever.cli.options import json_option, pass_instance
from lever.cli.output import print_json, print_line, print_stderr, print_table
from lever.common.errors import LeverError
from lever.common.limits.aggregate import MAX_ROUTE_BATCH_MESSAGES, ROUTE_BATCH_TIMEOUT_SECONDS
from lever.protocol.admin.routing import PREVIEW_ROUTING, RoutingPreviewRequest, RoutingPreviewResponse
from lever.protocol.jsonrpc import parse_strict

_INPUT_HINT = 'Give one JSON string on each line, such as "list the open orders".'


@click.command()
@click.argument("message")
@click.option(
    "--agent",
    default="manager",
    show_default=True,
    help="Whose grants and settings to use.",
    shell_complete=complete_agent_names,
)
@json_option
@pass_instance
def command(instance: Instance, message: str, agent: str, as_json: bool) -> None:
    """Show what an agent would be offered for MESSAGE, with scores.

    With - for MESSAGE, read one JSON string from each line of standard input. Each is a fresh conversation. Nothing
    is called. With no broker running, the agent's tools are started for a moment.
    """
    messages = _read_messages() if message == "-" else [message.encode(errors="replace").decode()]
    printed_warnings: set[str] = set()
    for start in range(0, len(messages) or 1, MAX_ROUTE_BATCH_MESSAGES):
        request = RoutingPreviewRequest(agent=agent, messages=messages[start : start + MAX_ROUTE_BATCH_MESSAGES])
        response = instance.send_request(PREVIEW_ROUTING, request, ROUTE_BATCH_TIMEOUT_SECONDS)
        for warning in _list_warnings(response):
            if warning not in printed_warnings:
                printed_warnings.add(warning)
                print_stderr(warning)
        for result in response["results"]:
            if as_json:
                print_json(result)
            else:
                _print_result(response, result)


def _read_messages() -> list[str]:
    messages = []
    lines = sys.stdin.buffer.read().removeprefix(codecs.BOM_UTF8).splitlines()
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            message = parse_strict(line)
        except ValueError:
            raise LeverError(f"line {line_number} is not JSON in UTF-8", _INPUT_HINT) from None
        if not isinstance(message, str):
            raise LeverError(f"line {line_number} is not a JSON string", _INPUT_HINT)
        messages.append(message)
    return messages


def _list_warnings(response: RoutingPreviewResponse) -> list[str]:
    routing_off_warning = f"Routing is off for {response['agent']}. This is what `routing: true` would offer."
    return (
        [routing_off_warning] * (not response["routing"])
        + ["Ranking with FTS5."] * (response["method"] == "fts5")
        + list(response["notes"])
    )


def _print_result(response: RoutingPreviewResponse, result: Mapping[str, Any]) -> None:
    ranked = result["ranked"]
    rows = [
        (entry["tool"], entry["op"], f"{entry['score']:.3f}", "yes" if entry["offered"] else "no") for entry in ranked
    ]
    print_table([("TOOL", "OP", "SCORE", "OFFERED"), *rows])
    exposed_count = sum(entry["offered"] for entry in ranked)
    print_line(f"{exposed_count} of {response['items']} offered, in {result['ms']:.1f} ms ({response['method']}).")
