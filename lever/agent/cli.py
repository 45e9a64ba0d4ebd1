"""The `lever-agent` command. Errors are converted here to a message and exit status 1."""

import json
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TextIO, TypeVar

import click
import msgspec
import uvloop

from lever import __version__
from lever.agent import lifecycle, options
from lever.agent.client.renewing_client import call_api_sync
from lever.agent.client.single_call import call_op
from lever.agent.client.token_cache import TokenResponse
from lever.agent.gateway.prompt_hook import TURN_PATH, build_turn_request
from lever.agent.state_directory import AgentStateDirectory
from lever.common.errors import LeverError, Refusal
from lever.common.text import escape_control_characters
from lever.common.verbose_option import add_verbose_option
from lever.protocol.jail_paths import HARNESSES

_T = TypeVar("_T")


class _DelegationResponse(msgspec.Struct):
    """The broker's response without the token, which the recipient fetches itself."""

    id: str
    tool: str
    op: str
    to: str
    expires: float


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, message="lever-agent %(version)s")
def commands() -> None:
    """An agent's side of lever: enrol with a broker, and call the tools that it grants."""


@commands.command("boot")
@click.option("--ticket", type=click.Path(path_type=Path), metavar="FILE", help="From `lever ticket`; needed once.")
@click.option(
    "--harness",
    "harnesses",
    type=click.Choice([*HARNESSES, "none"]),
    multiple=True,
    help="Where to register the tools and models; may be repeated.  [default: every one installed]",
)
@options.directory
@options.as_json
def _run_boot(ticket: Path | None, harnesses: tuple[str, ...], directory: AgentStateDirectory, as_json: bool) -> None:
    """Enrol, start the gateway in the background, and register the tools. Safe to run again."""
    if "none" in harnesses and len(set(harnesses)) > 1:
        raise click.UsageError("--harness none cannot be combined with another harness.")
    boot_result = lifecycle.boot_agent(
        directory, ticket, [name for name in harnesses if name != "none"] if harnesses else None
    )
    agent, broker = boot_result.enrolment.issued.agent, boot_result.enrolment.broker
    if as_json:
        files = {"cert": str(directory.cert_path), "key": str(directory.key_path), "ca": str(directory.ca_path)}
        tools = {tool: boot_result.gateway.get_tool_url(tool) for tool in boot_result.tools}
        models = {model.name: {"style": model.style, "url": model.url} for model in boot_result.llms}
        urls = {
            "gateway": boot_result.gateway.url,
            "tools": tools,
            "models": models,
            "proxy": boot_result.gateway.proxy_url,
        }
        urls |= {"combined": boot_result.gateway.aggregate_url} if boot_result.routing else {}
        _print_line(json.dumps({"agent": agent, "broker": broker, **files, **urls, "env": boot_result.env}))
    else:
        _print_line(f"{agent} is enrolled at {broker}, and its gateway listens on port {boot_result.gateway.port}.")
        _print_line(f"Tools: {', '.join(boot_result.tools) or 'none yet; ask the owner for a grant'}")
        if boot_result.routing:
            _print_line("Routing is on: the tools are exposed through one server, lever.")
        if boot_result.llms:
            _print_line(f"Models: {', '.join(model.name for model in boot_result.llms)}")
        titles = ", ".join(boot_result.registered)
        _print_line(
            f"Registered with {titles}." if titles else "`lever-agent boot --harness none --json` gives the URLs."
        )
    for line in (*boot_result.warnings, *boot_result.errors):
        _print_line(line, sys.stderr)
    if boot_result.errors:
        sys.exit(1)


@commands.command("call")
@options.tool
@options.op
@options.arguments
@options.conversation
@options.turn
@click.option("--replay", is_flag=True, help="Send Lever-Replay: 1.")
@options.directory
@options.as_json
def _run_call(
    tool: str,
    op: str,
    arguments: bytes,
    conversation: str | None,
    turn: str | None,
    replay: bool,
    directory: AgentStateDirectory,
    as_json: bool,
) -> None:
    """Call an op and print its result; exit 1 on a refusal or an error.

    ARGS is a JSON object, or - to read one from standard input.
    """
    header_values = {b"lever-conversation": conversation, b"lever-turn": turn, b"lever-replay": "1" if replay else None}
    headers = {name: value.encode() for name, value in header_values.items() if value}
    outcome = uvloop.run(call_op(directory, tool, op, arguments, headers))
    _print_line(outcome.json if as_json else outcome.text)
    sys.exit(0 if outcome.ok else 1)


@commands.command("turn")
@options.message
@options.conversation
@options.directory
@options.as_json
def _run_turn(message: str, conversation: str | None, directory: AgentStateDirectory, as_json: bool) -> None:
    """Route a turn, and print the text to add to the model's context.

    MESSAGE is what the user said, or - to read it from standard input.
    """
    turn = _call_api(directory, TURN_PATH, build_turn_request(message, conversation), dict[str, Any])
    _print_line(json.dumps(turn) if as_json else turn["context"])


@commands.command("token")
@options.tool
@options.op
@options.where
@options.ttl
@options.directory
def _run_token(directory: AgentStateDirectory, **request_fields: object) -> None:
    """Print a token, for a client that speaks mTLS to the broker itself."""
    _print_line(_call_api(directory, "/tokens", request_fields, TokenResponse).tokens[0].token)


@commands.command("delegate")
@options.tool
@options.op
@options.to
@options.where
@options.ttl
@options.directory
@options.as_json
def _run_delegate(directory: AgentStateDirectory, as_json: bool, **request_fields: object) -> None:
    """Let another agent use an op. Its gateway picks the token up by itself."""
    delegation = _call_api(directory, "/delegate", request_fields, _DelegationResponse)
    expiry = datetime.fromtimestamp(delegation.expires, UTC).isoformat(timespec="seconds")
    message = f"{delegation.to} may use {delegation.tool} {delegation.op} until {expiry}, with token {delegation.id}"
    _print_line(json.dumps(msgspec.structs.asdict(delegation)) if as_json else message)


@commands.command("stop")
@options.directory
def _run_stop(directory: AgentStateDirectory) -> None:
    """Stop the gateway. The agent stays enrolled, and `boot` starts it again."""
    _print_line("The gateway has stopped." if lifecycle.stop_agent(directory) else "The gateway was not running.")


add_verbose_option(commands, "Log debug messages. A gateway that this command starts does too.")


def _call_api(
    directory: AgentStateDirectory, path: str, request_fields: Mapping[str, object], response_type: type[_T]
) -> _T:
    response = call_api_sync(
        directory, path, {key: value for key, value in request_fields.items() if value is not None}, response_type
    )
    if isinstance(response, Refusal):
        # so that `$(lever-agent token ...)` is a token or nothing
        _print_line(json.dumps(response.to_json()), sys.stderr)
        sys.exit(1)
    return response


def _print_line(text: str, stream: TextIO | None = None) -> None:
    """Print `text`: with control characters escaped for a terminal, and otherwise unchanged, in UTF-8."""
    stream = stream or sys.stdout
    if stream.isatty():
        text = "\n".join(map(escape_control_characters, text.split("\n")))
    stream.buffer.write(text.encode(errors="backslashreplace") + b"\n")
    stream.buffer.flush()


def main() -> None:
    try:
        commands(prog_name="lever-agent")
    except LeverError as error:
        lever_error = error
    except OSError as error:
        path_prefix = f"{error.filename}: " if error.filename else ""
        lever_error = LeverError(
            f"{path_prefix}{error.strerror or error}", "Correct the error, then run the command again."
        )
    _print_line(f"lever-agent: {lever_error}", sys.stderr)
    sys.exit(1)
