"""Chooses what a new server's sandbox gets, and describes it: the workspace or the internet, never both unasked."""

import json
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lever.admin.services.tool_install.tool_entry import ToolEntry
from lever.auth.policy.egress_rules import ANY_PUBLIC, EgressRule
from lever.config.schema import AGENT_PLACEHOLDER, ToolConfig
from lever.sandbox.tool.data_files import create_directory
from lever.sandbox.tool.mounts import describe_database_fix
from lever.sandbox.tool.packages import find_package
from lever.sandbox.tool.reachable_paths import list_reachable_paths
from lever.upstream.mcp.listing import ToolListing

_PATH_PARAMETER = re.compile(r"(.*_)?(file_?)?(paths?|file(name)?s?|dir|director(y|ies)|folder|cwd|workdir)")
_URL_PARAMETER = re.compile(r"(.*_)?urls?")
_BROWSERS = ("chromium", "chromium-browser", "google-chrome-stable", "google-chrome")
_BROWSER_CONFIG = "/etc/chromium.d"  # Debian's launcher script exits without it
_REMOTE_BROWSER = re.compile(r"--(cdp-endpoint|extension|browser-?url|ws-?endpoint|auto-?connect)", re.IGNORECASE)
_OWN_BROWSER = re.compile(r"--(executable-?path|browser|channel)\b", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Preset:
    workspace: bool
    browser_arguments: tuple[str, ...] = ()  # what lets its browser start in a sandbox
    optional_flag: str | None = None  # needed in a sandbox by the versions that accept it


# By the name of the package or of its program.
_PRESETS: Mapping[str, Preset] = {
    **dict.fromkeys(
        ("mcp-server-git", "markitdown-mcp", "repomix", "excel-mcp-server", "desktop-commander"), Preset(True)
    ),
    **dict.fromkeys(("mcp-server-sqlite", "mcp-server-motherduck"), Preset(False)),
    "mcp-server-fetch": Preset(False, optional_flag="--allow-private-ips"),
    **dict.fromkeys(("@playwright/mcp", "playwright-mcp"), Preset(False, ("--headless", "--no-sandbox"))),
    "chrome-devtools-mcp": Preset(False, ("--headless", "--chrome-arg=--no-sandbox")),
}


def find_preset(tool: ToolConfig) -> Preset | None:
    package = find_package(tool.command, tool.cwd)
    name = package.name if package else os.path.basename(tool.command[0])
    return _PRESETS.get(name) or _PRESETS.get(name.rpartition("/")[2])


def get_sandbox_keys(entry: ToolEntry) -> dict[str, Any]:
    return dict(entry["sandbox"]) if isinstance(entry.get("sandbox"), dict) else {}


def get_listed_egress(entry: ToolEntry) -> list[str] | None:
    """Return the entries of both `egress` keys, or None if `entry` has neither."""
    lists = [keys["egress"] for keys in (entry, get_sandbox_keys(entry)) if "egress" in keys]
    return [host for hosts in lists for host in hosts or ()] if lists else None


def add_egress(entry: ToolEntry, hosts: Sequence[str]) -> None:
    listed = get_listed_egress(entry) or []
    if missing := [host for host in hosts if host not in listed]:
        entry["egress"] = [*entry.get("egress", ()), *missing]


def remove_public_egress(entry: ToolEntry) -> None:
    for keys in (entry, entry["sandbox"] if isinstance(entry.get("sandbox"), dict) else {}):
        if "*" in keys.get("egress", ()):
            keys["egress"] = [host for host in keys["egress"] if host != "*"]


def configure_browser(entry: ToolEntry, preset: Preset, name: str) -> list[str]:
    """Add what a browser needs in a sandbox to `entry`, and return notes for the owner."""
    command = entry["command"]
    if not preset.browser_arguments or any(map(_REMOTE_BROWSER.match, command)):
        return []
    arguments = [
        argument for argument in preset.browser_arguments if not any(word.startswith(argument) for word in command)
    ]
    if not any(map(_OWN_BROWSER.match, command)) and (
        browser := next(filter(None, map(shutil.which, _BROWSERS)), None)
    ):
        arguments.append(f"--executable-path={browser}")
    entry["command"] = [*command, *arguments]
    keys = get_sandbox_keys(entry)
    if os.path.isdir(_BROWSER_CONFIG) and _BROWSER_CONFIG not in keys.get("read", ()):
        entry["sandbox"] = keys | {"read": [*keys.get("read", ()), _BROWSER_CONFIG]}
    notes = [f"Added to its command, so that its browser starts in the sandbox: {' '.join(arguments)}"]
    hint = f"To let it open a local site: lever add {name} --replace --egress localhost:PORT"
    return [*(notes if arguments else ()), hint]


def count_path_ops(listing: ToolListing) -> tuple[int, int]:
    """Return how many ops take a local path, and how many take a URL."""
    parameters = [
        list(_list_parameters(json.loads(bytes(op.definition)).get("inputSchema"))) for op in listing.ops.values()
    ]
    path_count, url_count = (
        sum(any(map(pattern.fullmatch, names)) for names in parameters) for pattern in (_PATH_PARAMETER, _URL_PARAMETER)
    )
    return path_count, url_count


def _list_parameters(schema: object) -> Iterator[str]:
    """Yield the names of the top-level parameters, in snake case."""
    properties = schema.get("properties") if isinstance(schema, dict) else None
    for name in properties if isinstance(properties, dict) else ():
        yield re.sub(r"(?<=[a-z0-9])(?=[A-Z])|-", "_", name).lower()


def describe_route(route: EgressRule) -> str:
    if route.target == ANY_PUBLIC:
        return "every public address"
    return f"*.{route.target}" if route.is_wildcard else str(route.target)


def list_files(tool: ToolConfig) -> tuple[list[str], list[str]]:
    """Return the paths that a sandboxed tool can write, and those that it can only read, apart from its install."""
    if tool.sandbox is None:
        return [], []
    paths = list_reachable_paths(tool, tool.sandbox)
    return [*map(str, paths.writable)], [*map(str, paths.readable)]


def describe_withheld_paths(tool: ToolConfig) -> Iterator[str]:
    """Yield a note for each path that the owner may expect a sandboxed tool to have, and the flag that allows it."""
    if tool.sandbox is None:
        return
    paths = list_reachable_paths(tool, tool.sandbox)
    for database in paths.read_only_databases:
        yield f"{database} is read-only, since its directory contains other files. {describe_database_fix(database)}"
    for path in paths.hidden:
        if path.name == ".env":
            yield f"{path} is hidden. To show it: lever add {tool.name} --replace --read {shlex.quote(str(path))}"


def list_database_directories(tool: ToolConfig) -> list[Path]:
    """Return the directories that a sandboxed tool gets only for as long as they contain nothing but its databases."""
    directories = list_reachable_paths(tool, tool.sandbox).database_directories if tool.sandbox else []
    return [directory for directory in directories if AGENT_PLACEHOLDER not in str(directory)]


def add_writable_directories(entry: ToolEntry, directories: Sequence[Path]) -> None:
    """Create `directories`, and list them under the `sandbox.write` of `entry`."""
    for directory in directories:
        create_directory(directory)
        keys = get_sandbox_keys(entry)
        entry["sandbox"] = keys | {"write": [*keys.get("write", ()), str(directory)]}


def describe_access(tool: ToolConfig) -> dict[str, Any] | None:
    """Return what a sandboxed tool can reach, for the report of `add`."""
    if tool.sandbox is None:
        return None
    writable, readable = list_files(tool)
    network = [*dict.fromkeys(map(describe_route, tool.sandbox.egress))]
    return {"workspace": tool.sandbox.has_workspace_access, "write": writable, "read": readable, "network": network}
