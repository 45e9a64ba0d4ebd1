"""`lever voice`."""

import os
import subprocess

import click

from lever.cli.instance import Instance
from lever.cli.options import config_option, pass_instance
from lever.cli.output import print_line
from lever.common.errors import LeverError
from lever.config import load_config
from lever.config.schema import ToolConfig
from lever.config.tools.workspace_isolation import VOICE_PROGRAMS, is_first_party


@click.group()
@config_option
def command() -> None:
    """Set up dictation and read-aloud."""


@command.command()
@pass_instance
def fetch(instance: Instance) -> None:
    """Download the models of the configured voice tools, and record their hashes.

    A model that is already there and intact is kept. Works with the broker up or down.
    """
    tools = [
        deployment
        for tool in load_config(instance.config_path).tools.values()
        for deployment in tool.all_deployments
        if _is_voice_tool(deployment)
    ]
    if not tools:
        raise LeverError(
            f"no tool in {instance.config_path} runs {' or '.join(VOICE_PROGRAMS.values())}",
            "Add one under broker.tools, such as {name: tts, command: [lever-tool-tts]}; see docs/voice.md.",
        )
    if failed := [tool.name for tool in tools if not _fetch_model(tool)]:
        raise LeverError(f"could not fetch the model of: {', '.join(failed)}", "The cause is above.")
    print_line("The models are ready. If the broker is up, run `lever reload`.")


def _is_voice_tool(tool: ToolConfig) -> bool:
    return is_first_party(tool.command) and any(
        os.path.basename(argument) in VOICE_PROGRAMS.values() for argument in tool.command
    )


def _fetch_model(tool: ToolConfig) -> bool:
    print_line(f"Fetching for {tool.name}")
    # The owner's environment is inherited, for a proxy or a mirror of the hub.
    env = os.environ | {name: value for name, value in tool.env.items() if isinstance(value, str)}
    return subprocess.run([*tool.command, "--fetch"], cwd=tool.cwd, env=env, stdin=subprocess.DEVNULL).returncode == 0
