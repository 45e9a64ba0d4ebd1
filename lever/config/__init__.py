"""An instance's config: `lever.yaml` and `lever.d/`, parsed strictly into frozen types."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from lever.config.paths import HOST_FILE

if TYPE_CHECKING:
    from lever.config.schema import Config, LlmConfig, ToolConfig


def load_config(path: Path) -> "Config":
    """Load and validate the config at `path`, or raise `ConfigError`. Nothing is written."""
    # Imported lazily, so that commands that only locate the state directory do not load the YAML parser.
    from lever.config.loader import read_instance

    return read_instance(path)


def load_tools(path: Path) -> "Mapping[str, ToolConfig]":
    """Load the tools of an instance or a service host."""
    from lever.config.service_host import read_host_config

    return read_host_config(path).tools if path.name == HOST_FILE else load_config(path).tools


def load_secret_users(path: Path) -> "list[ToolConfig | LlmConfig]":
    """Load the tools and LLMs of an instance, or the tools of a service host."""
    if path.name == HOST_FILE:
        return [*load_tools(path).values()]
    config = load_config(path)
    return [*config.tools.values(), *config.models.values()]
