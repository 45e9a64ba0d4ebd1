"""The options and arguments of `lever-agent`, each checked before anything is sent."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import click
import msgspec

from lever.agent.client.request import TOOL_NAME
from lever.agent.state_directory import AgentStateDirectory
from lever.common.durations import parse_duration
from lever.common.limits.net import MAX_MESSAGE_BYTES
from lever.protocol import jsonrpc


def _make_parser_callback(
    parse: Callable[[str], object],
) -> Callable[[click.Context, click.Parameter, str | None], object]:
    """Return a click callback that converts a ValueError from `parse` into a usage error."""

    def callback(context: click.Context, _parameter: click.Parameter, value: str | None) -> object:
        if context.resilient_parsing:  # a shell is completing the line, so `-` must not wait for input
            return None
        try:
            return None if value is None else parse(value)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return callback


def _parse_tool_name(name: str) -> str:
    if not TOOL_NAME.fullmatch(name):
        raise ValueError(
            "a tool name may contain only letters, digits, - and _. Pass TOOL and OP as separate arguments."
        )
    return name


def _parse_text(value: str) -> str:
    if not value.isprintable():
        raise ValueError("the value contains a control character, or bytes that are not UTF-8.")
    return value


def _validate_json_object(data: bytes) -> bytes:
    example = """Write one JSON object, such as '{"table": "orders"}'."""
    try:
        data = data.decode("utf-8-sig").strip().encode()
        parsed = jsonrpc.parse_strict(data)
    except ValueError as error:
        raise ValueError(f"{error}. {example}") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"the value is not an object. {example}")
    return data


def _read_argument(text: str) -> bytes:
    data = sys.stdin.buffer.read(MAX_MESSAGE_BYTES + 1) if text == "-" else os.fsencode(text)
    if len(data) > MAX_MESSAGE_BYTES:
        raise ValueError(f"the value is larger than {MAX_MESSAGE_BYTES:,} bytes.")
    return data


def _parse_arguments(text: str) -> bytes:
    return _validate_json_object(_read_argument(text))


def _parse_message(text: str) -> str:
    return _read_argument(text).decode("utf-8-sig")


directory = click.option(
    "--dir",
    "directory",
    metavar="DIR",
    envvar="LEVER_AGENT_DIR",
    default="~/.lever-agent",
    callback=_make_parser_callback(lambda path: AgentStateDirectory(Path(path))),
    help="The agent's private directory.  [default: $LEVER_AGENT_DIR, or ~/.lever-agent]",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
message = click.argument("message", callback=_make_parser_callback(_parse_message))
tool = click.argument("tool", callback=_make_parser_callback(_parse_tool_name))
op = click.argument("op", callback=_make_parser_callback(_parse_text))
arguments = click.argument(
    "arguments", metavar="[ARGS]", default="{}", callback=_make_parser_callback(_parse_arguments)
)
to = click.option(
    "--to",
    metavar="AGENT",
    required=True,
    callback=_make_parser_callback(_parse_text),
    help="The agent that receives the token.",
)
conversation = click.option(
    "--conversation", metavar="ID", callback=_make_parser_callback(_parse_text), help="The conversation's id."
)
turn = click.option("--turn", metavar="ID", callback=_make_parser_callback(_parse_text), help="Send Lever-Turn.")
where = click.option(
    "--where",
    metavar="JSON",
    callback=_make_parser_callback(lambda text: msgspec.Raw(_validate_json_object(os.fsencode(text)))),
    help="""Restrict the token with argument rules, such as '{"table": "orders"}'.""",
)
ttl = click.option(
    "--ttl",
    metavar="TIME",
    callback=_make_parser_callback(parse_duration),
    help="Shorten the token's lifetime: 90s, 15m, 1h.",
)
