"""Parse the manifests in `plugins/`. A manifest declares tools and files, and cannot grant access to them."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from lever.common.limits.plugins import MAX_PLUGINS, MAX_VERSION_CHARS
from lever.config.paths import PLUGIN_DIRECTORY
from lever.config.schema import Plugin
from lever.config.workspace import Workspace
from lever.config.yaml_nodes import ConfigNode, build_config_error
from lever.config.yaml_parser import read_document

MANIFEST_FILE = "plugin.yaml"
PLUGIN_STATE_DIRECTORY = "state"  # in a plugin's directory: written by its tools, and preserved on upgrade
MANIFEST_KEYS = ("name", "version", "description", "tools", "files")
_OWNER_ONLY_KEYS = ("broker", "manager", "workers", "models", "grants", "obtain", "delegate", "switches", "tree")

StagedPlugins = Mapping[str, Path]  # by plugin name: a directory to read instead of the installed one


@dataclass(frozen=True, slots=True)
class PluginManifest:
    plugin: Plugin
    tools: list[ConfigNode]
    files: list[ConfigNode]


def list_plugins(root: Path) -> dict[str, Path]:
    """Return each installed plugin's directory. Hidden directories belong to installations in progress."""
    directory = root / PLUGIN_DIRECTORY
    try:
        entries = sorted(directory.iterdir()) if os.path.isdir(directory) else []
    except OSError as error:
        raise build_config_error(
            PLUGIN_DIRECTORY, f"cannot be read: {error.strerror}", "The path must be a readable directory."
        ) from None
    plugin_directories = {
        entry.name: entry for entry in entries if not entry.name.startswith(".") and os.path.isdir(entry)
    }
    if len(plugin_directories) > MAX_PLUGINS:
        raise build_config_error(PLUGIN_DIRECTORY, f"contains more than {MAX_PLUGINS} plugins", "Remove some.")
    return plugin_directories


def read_plugins(root: Path, workspace: Workspace, staged: StagedPlugins) -> Iterator[PluginManifest]:
    for name, directory in sorted({**list_plugins(root), **staged}.items()):
        label = f"{PLUGIN_DIRECTORY}/{name}/{MANIFEST_FILE}"
        workspace.require_outside_workspace(directory / MANIFEST_FILE, label, "the plugin's manifest")
        manifest = read_manifest(directory, label)
        if manifest.plugin.name != name:
            message = f"the plugin is named `{manifest.plugin.name}`, but its directory `{name}`"
            raise build_config_error(label, message, "Give both the same name.")
        for file in manifest.files:
            workspace.require_outside_workspace(directory / file.as_text(), file.source, "the plugin's file")
        yield manifest


def read_manifest(directory: Path, label: str) -> PluginManifest:
    """Read a manifest, except for the tool entries, which depend on the rest of the config."""
    if not os.path.lexists(directory / MANIFEST_FILE):
        similar_names = [
            name for name in os.listdir(directory) if name.lower().startswith(("plugin.yaml", "plugin.yml"))
        ]
        hint = (
            f"Rename {similar_names[0]} to {MANIFEST_FILE}."
            if similar_names
            else "A plugin requires a manifest at the root of its directory."
        )
        raise build_config_error(label, "does not exist", hint)
    document = read_document(directory / MANIFEST_FILE, label)
    for key, node in document.as_dict().items():
        if key in _OWNER_ONLY_KEYS:
            hint = "Remove it. Grants, workers, models and broker settings are the owner's; tools go under `tools`."
            raise node.build_error(f"a plugin grants nothing, so its manifest cannot have `{key}`", hint)
    mapping = document.as_mapping("a plugin's manifest", MANIFEST_KEYS)
    name, version = mapping.require("name").as_name(), mapping.require("version").as_text()
    if len(version) > MAX_VERSION_CHARS:
        raise mapping.require("version").build_type_error(f"at most {MAX_VERSION_CHARS} characters")
    if not (tools := mapping.require("tools").as_list()):
        raise mapping.require("tools").build_type_error("at least one tool")
    description = " ".join(mapping.read_optional("description", ConfigNode.as_text, "").split())
    plugin = Plugin(name, version, description, directory, directory.stat().st_ino)
    return PluginManifest(
        plugin, tools, [_validate_file_entry(item) for item in mapping.get_or_default("files").as_list()]
    )


def _validate_file_entry(node: ConfigNode) -> ConfigNode:
    path = Path(node.as_text())
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise node.build_error(
            f"`{path}` is not inside the plugin's directory", "List each file or directory, as in [server.py]."
        )
    if path.parts[0] == PLUGIN_STATE_DIRECTORY:
        raise node.build_error(
            f"`{PLUGIN_STATE_DIRECTORY}` is reserved for the output of the plugin's tools",
            "Rename the file or directory.",
        )
    return node
