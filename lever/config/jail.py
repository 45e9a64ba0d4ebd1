"""An agent's `jail` key, and the `memory` and `processes` keys that it shares with a tool's `sandbox`."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import TypeVar

from lever.common.limits import MIB
from lever.common.limits.jail import DEFAULT_PROCESSES, MAX_MEMORY_BYTES, MAX_PROCESSES, MIN_MEMORY_BYTES, MIN_PROCESSES
from lever.config.schema import JailConfig, PublishedPort
from lever.config.workspace import Workspace
from lever.config.yaml_nodes import ConfigMapping, ConfigNode

T = TypeVar("T")

JAIL_KEYS = ("read", "write", "hide", "show", "unprotect", "env", "publish", "memory", "processes", "timeout")
_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) ?([kmgt])(?:i?b?)", re.IGNORECASE)
_PORT_MAPPING = re.compile(r"(?:([0-9]{1,5}):)?([0-9]{1,5})")
_PORTS = range(1, 65536)


def read_jail(entries: Iterable[ConfigMapping], root: Path, workspace: Workspace) -> JailConfig:
    """Merge the `jail` keys of one agent's entries, one entry for each config file.

    Lists are concatenated. A scalar or an `env` variable that two files set must have the same value in both.
    """
    sections = [entry.get_or_default("jail").as_mapping("`jail`", JAIL_KEYS) for entry in entries]

    def read_list(key: str, read_item: Callable[[ConfigNode], T]) -> tuple[T, ...]:
        return tuple(
            dict.fromkeys(read_item(item) for section in sections for item in section.get_or_default(key).as_list())
        )

    def read_scalar(key: str, read_value: Callable[[ConfigNode], T]) -> T | None:
        values = [value for section in sections if (value := section.find(key))]
        return _read_unanimous(values, read_value) if values else None

    return JailConfig(
        read=read_list("read", lambda item: _read_host_path(item, root, workspace)),
        write=read_list("write", lambda item: _read_host_path(item, root, workspace)),
        hide=read_list("hide", _read_pattern),
        show=read_list("show", _read_pattern),
        unprotect=read_list("unprotect", _read_pattern),
        env=_read_env(sections),
        publish=_read_published_ports(sections),
        memory=read_scalar("memory", read_memory),
        processes=read_scalar("processes", read_processes) or DEFAULT_PROCESSES,
        timeout=read_scalar("timeout", ConfigNode.as_duration),
    )


def read_memory(value: ConfigNode) -> int:
    """Return the bytes in a size such as `512M` or `4GiB`. Every unit is a power of 1024."""
    match = _SIZE.fullmatch(value.as_text().strip())
    size_bytes = int(float(match[1]) * 1024 ** ("kmgt".index(match[2].lower()) + 1)) if match else 0
    if not MIN_MEMORY_BYTES <= size_bytes <= MAX_MEMORY_BYTES:
        raise value.build_type_error(
            f"a size of at least {MIN_MEMORY_BYTES // MIB}M", "Use a value such as 512M or 4G."
        )
    return size_bytes


def read_processes(value: ConfigNode) -> int:
    """Return the maximum number of processes and threads."""
    return value.as_integer(MIN_PROCESSES, MAX_PROCESSES)


def parse_published_port(text: str) -> PublishedPort:
    """Parse `PORT` or `HOST_PORT:JAIL_PORT`, or raise ValueError."""
    match = _PORT_MAPPING.fullmatch(text.strip())
    if not match or not all(int(port) in _PORTS for port in match.groups() if port):
        raise ValueError("a published port must be PORT or HOST_PORT:JAIL_PORT, each from 1 to 65535, with no address")
    return PublishedPort(host_port=int(match[1] or match[2]), jail_port=int(match[2]))


def _read_unanimous(values: Sequence[ConfigNode], read_value: Callable[[ConfigNode], T]) -> T:
    first = read_value(values[0])
    for value in values[1:]:
        if read_value(value) != first:
            raise value.build_error(f"`{value.key}` under `jail` has another value at {values[0].source}", "Keep one.")
    return first


def _read_host_path(item: ConfigNode, root: Path, workspace: Workspace) -> Path:
    path = item.as_path(root)
    hint = "Use a path outside the workspace; an agent's own directory is already in its jail."
    workspace.require_outside_workspace(path, item.source, f"the `{item.key}` path", hint)
    return Path(os.path.normpath(path))


def _read_pattern(item: ConfigNode) -> str:
    pattern = item.as_text()
    if pattern.startswith(("/", "~/")) or ".." in PurePosixPath(pattern).parts:
        message = f"the `{item.key}` pattern {pattern} is not relative to the workspace"
        raise item.build_error(message, 'Use a value such as secrets/prod.json or "*.pem".')
    return pattern


def _read_env(sections: Sequence[ConfigMapping]) -> dict[str, str]:
    values_by_name: dict[str, list[ConfigNode]] = {}
    for section in sections:
        for name, value in section.get_or_default("env").as_dict().items():
            if not re.fullmatch(r"[^=\s]+", name):
                raise value.build_error("not the name of an environment variable", "Write NAME: value.")
            if not isinstance(value.data, str):
                hint = "The agent can read its environment, so give a credential to a tool or a model instead."
                raise value.build_type_error("plain text", hint)
            values_by_name.setdefault(name, []).append(value)
    return {name: _read_unanimous(values, ConfigNode.as_scalar) for name, values in values_by_name.items()}


def _read_published_ports(sections: Sequence[ConfigMapping]) -> tuple[PublishedPort, ...]:
    by_host_port: dict[int, PublishedPort] = {}
    for item in (item for section in sections for item in section.get_or_default("publish").as_list()):
        try:
            port = parse_published_port(item.as_text())
        except ValueError as error:
            raise item.build_error(f"`publish`: {error}", "Use a value such as 3000 or 8080:3000.") from None
        if by_host_port.setdefault(port.host_port, port) != port:
            raise item.build_error(
                f"`publish` maps the host port {port.host_port} twice", "Remove one of the two entries."
            )
    return tuple(by_host_port.values())
