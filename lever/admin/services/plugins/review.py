"""Describes what a plugin would run, connect to and read, for the owner to review before installation."""

import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lever.admin.services.tool_install.replacement import iter_relaxed_restrictions
from lever.config.schema import Config, ToolConfig
from lever.net.urls import split_url


def list_plugin_tools(config: Config, plugin: str) -> list[ToolConfig]:
    return [tool for tool in config.tools.values() if tool.plugin == plugin]


def describe_plugin(config: Config, plugin: str, install_directory: Path) -> list[dict[str, Any]]:
    """Return an entry for each deployment of each tool, with paths as they will be in `install_directory`."""
    directory = str(config.plugins[plugin].directory)

    def relocate_paths(text: object) -> str:
        return str(text).replace(directory, str(install_directory))

    return [
        _describe_deployment(deployment, relocate_paths)
        for tool in list_plugin_tools(config, plugin)
        for deployment in tool.all_deployments
    ]


def list_sensitive_permissions(config: Config, plugin: str, is_set: Callable[[str], bool]) -> Iterator[str]:
    """Yield the owner's resources that the plugin requests. Names prove nothing: a plugin can be named after any
    secret.
    """
    tools, directory = list_plugin_tools(config, plugin), config.plugins[plugin].directory
    used_secrets = {
        reference.secret for tool in config.tools.values() if tool.plugin != plugin for reference in tool.credentials
    }
    used_secrets |= {reference.secret for llm in config.models.values() for reference in llm.credentials}
    for tool in tools:
        for credential in tool.credentials:
            if credential.file and not Path(os.path.realpath(credential.file)).is_relative_to(directory):
                yield f"{tool.name} is given the file {os.path.normpath(credential.file)}"
            elif (secret := credential.secret) and (secret in used_secrets or is_set(secret)):
                yield f"{tool.name} is given your secret `{secret}`"
            elif secret and not f"{secret}-".startswith(f"{plugin}-"):
                yield f"{tool.name} is given the secret `{secret}`, which is not named after the plugin"
        yield from (
            f"{tool.name} uses your service host `{deployment.host.name}`"
            for deployment in tool.all_deployments
            if deployment.host
        )


def list_upgrade_loosenings(old: Config, new: Config, plugin: str) -> Iterator[str]:
    """Yield each restriction on the plugin's tools that its new version drops."""
    before = {tool.name: tool for tool in list_plugin_tools(old, plugin)}
    for tool in (tool for tool in list_plugin_tools(new, plugin) if tool.name in before):
        staged, installed = new.plugins[plugin].directory, old.plugins[plugin].directory
        previous_deployments = {deployment.deployment: deployment for deployment in before[tool.name].all_deployments}
        for deployment in tool.all_deployments:
            previous = previous_deployments.get(deployment.deployment, before[tool.name])
            loosenings = iter_relaxed_restrictions(previous, _relocate_paths(deployment, staged, installed))
            yield from (f"{tool.name}: {loosening}" for loosening in loosenings)


def _relocate_paths(tool: ToolConfig, source: Path, target: Path) -> ToolConfig:
    def relocate(paths: Sequence[Path]) -> tuple[Path, ...]:
        return tuple(target / path.relative_to(source) if path.is_relative_to(source) else path for path in paths)

    if (sandbox := tool.sandbox) is None:
        return tool
    data = tuple(path for path in sandbox.data if not path.is_relative_to(source))
    return replace(
        tool, sandbox=replace(sandbox, read=relocate(sandbox.read), write=relocate(sandbox.write), data=data)
    )


def _describe_deployment(deployment: ToolConfig, relocate_paths: Callable[[object], str]) -> dict[str, Any]:
    sandbox = deployment.sandbox
    files: Sequence[object] = [*deployment.served_paths, *((*sandbox.read, *sandbox.write) if sandbox else ())]
    settings = [f"{name}={value}" for name, value in deployment.env.items() if isinstance(value, str)]
    destinations = [str(split_url(deployment.url)[0])] if deployment.url and not deployment.command else []
    destinations += [f"service host {deployment.host.name}"] if deployment.host else []
    return {
        "tool": deployment.name,
        "deployment": deployment.deployment or None,
        "runs": shlex.join(map(relocate_paths, [*settings, *deployment.command])) or None,
        "sandboxed": sandbox is not None,
        "reaches": destinations + [str(rule.target) for rule in (sandbox.egress if sandbox else ())],
        "secrets": [credential.secret for credential in deployment.credentials if credential.secret],
        "files": [
            relocate_paths(file)
            for file in (*(reference.file for reference in deployment.credentials if reference.file), *files)
        ],
        "autostart": deployment.autostart,
    }
