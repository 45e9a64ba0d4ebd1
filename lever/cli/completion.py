"""Shell completion of names. They come from the config, so the broker need not be running."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import click

from lever.cli.options import get_config_option
from lever.common.errors import LeverError
from lever.config import load_config
from lever.config.paths import find_config_path

if TYPE_CHECKING:
    from lever.config.schema import Config


def _make_completer(
    get_names: Callable[["Config"], Iterable[str]],
) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    def complete(ctx: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
        try:
            with ctx.scope(cleanup=False):
                config = load_config(find_config_path(get_config_option()))
        except (LeverError, OSError):  # a message would corrupt the line that is being typed
            return []
        return sorted(name for name in get_names(config) if name.startswith(prefix))

    return complete


complete_tool_names = _make_completer(lambda config: config.tools)
complete_agent_names = _make_completer(lambda config: config.agents)
