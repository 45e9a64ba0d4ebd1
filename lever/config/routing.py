"""Parse an agent's `routing`: the user-edited settings, then the overrides in `lever.d/_switches.yaml`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lever.common.limits.config import (
    MAX_CONTEXT_RESOURCES,
    MAX_NEW_ITEMS_PER_TURN,
    MAX_RETAINED_TURNS,
    MAX_STATIC_SKILL_CHARS,
)
from lever.config.agents import AgentSections
from lever.config.overrides import OVERRIDES_FILE
from lever.config.schema import SKILLS_TOOL, AgentConfig, RoutingConfig, Skill, ToolConfig
from lever.config.skills import digest_skills, read_skills
from lever.config.workspace import Workspace
from lever.config.yaml_nodes import RESERVED_NAME, ConfigMapping, ConfigNode, format_suggestion

_READERS: dict[str, Callable[[ConfigNode], object]] = {
    "sensitivity": lambda value: value.as_choice("lean", "balanced", "generous"),
    "new_per_turn": lambda value: value.as_integer(1, MAX_NEW_ITEMS_PER_TURN),
    "keep_turns": lambda value: value.as_integer(0, MAX_RETAINED_TURNS),
    "discover": ConfigNode.as_boolean,
    "fallback": lambda value: value.as_choice("all", "always"),
    "always": lambda value: frozenset(item.as_text() for item in to_node_list(value)),
}
ROUTING_SETTINGS = tuple(_READERS)
OVERRIDE_KEYS = ("enabled", *ROUTING_SETTINGS)
ROUTING_KEYS = (*OVERRIDE_KEYS, "pinned", "skills", "static")


def read_routing(
    agents: Mapping[str, AgentConfig],
    sections: AgentSections,
    files: Iterable[ConfigMapping],
    tools: Mapping[str, ToolConfig],
    root: Path,
    workspace: Workspace,
) -> dict[str, AgentConfig]:
    """Return `agents` with their routing settings. Overrides that name a removed item are ignored."""
    overrides = {
        name: mapping
        for file in files
        for name, mapping in read_routing_overrides(file.get_or_default("routing")).items()
    }
    updated_agents = {}
    for name, agent in agents.items():
        provided = [node for mapping in sections[name] if (node := mapping.find("routing"))]
        if len(provided) > 1:
            raise provided[1].build_error(
                f"{name} has another `routing` at {provided[0].source}", "Remove one of the two settings."
            )
        enabled, settings = (
            _read_routing_section(provided[0], tools, root, workspace) if provided else (False, RoutingConfig())
        )
        if override := overrides.get(name):
            enabled = override.read_optional("enabled", ConfigNode.as_boolean, enabled)
            settings = replace(settings, **_read_settings(override))
        updated_agents[name] = replace(agent, routing=settings if enabled else None, routing_settings=settings)
    return updated_agents


def read_routing_overrides(node: ConfigNode) -> dict[str, ConfigMapping]:
    if not node.is_null and not node.source.startswith(f"{OVERRIDES_FILE}:"):
        raise node.build_error("`routing` belongs to an agent", "Move it under `manager:` or into a worker's entry.")
    return {agent: entry.as_mapping("`routing`", OVERRIDE_KEYS) for agent, entry in node.as_dict().items()}


def validate_routing_override(mapping: ConfigMapping, tools: Mapping[str, ToolConfig], skills: Iterable[Skill]) -> None:
    mapping.read_optional("enabled", ConfigNode.as_boolean, True)
    _read_settings(mapping)
    _check_always(mapping.get_or_default("always"), tools, skills)


def to_node_list(node: ConfigNode) -> list[ConfigNode]:
    return node.as_list() if node.is_null or isinstance(node.data, list) else [node]


def _read_settings(mapping: ConfigMapping) -> dict[str, Any]:
    return {key: read(node) for key, read in _READERS.items() if (node := mapping.find(key))}


def _read_routing_section(
    node: ConfigNode, tools: Mapping[str, ToolConfig], root: Path, workspace: Workspace
) -> tuple[bool, RoutingConfig]:
    if isinstance(node.data, str):
        return node.is_null or node.as_boolean(), RoutingConfig()
    mapping = node.as_mapping("`routing`", ROUTING_KEYS)
    skill_nodes = to_node_list(mapping.get_or_default("skills"))
    directories = tuple(item.as_path(root) for item in skill_nodes)
    digest = digest_skills(directories)  # first, so that an edit during the load is detected as not yet applied
    skills = _mark_static_skills(read_skills(skill_nodes, root, workspace), mapping.get_or_default("static"))
    if skills and SKILLS_TOOL in tools:
        message = f"the tool `{SKILLS_TOOL}` at {tools[SKILLS_TOOL].source} has the name that is reserved for skills"
        raise skill_nodes[0].build_error(message, "Rename the tool.")
    _check_always(mapping.get_or_default("always"), tools, skills)
    context_resources = _read_context_resources(mapping.get_or_default("pinned"), tools)
    routing_config = RoutingConfig(
        **_read_settings(mapping),
        context_resources=context_resources,
        skills=skills,
        skill_directories=directories,
        digest=digest,
    )
    return mapping.read_optional("enabled", ConfigNode.as_boolean, True), routing_config


def _mark_static_skills(skills: tuple[Skill, ...], node: ConfigNode) -> tuple[Skill, ...]:
    names = [skill.name for skill in skills]
    for item in to_node_list(node):
        if item.as_text() not in names:
            raise item.build_error(
                f"unknown skill `{item.as_text()}` in `static`", format_suggestion(item.as_text(), names, "skills")
            )
    static = {item.as_text() for item in to_node_list(node)}
    skills = tuple(replace(skill, static=True) if skill.name in static else skill for skill in skills)
    if sum(len(skill.body) for skill in skills if skill.static) > MAX_STATIC_SKILL_CHARS:
        raise node.build_error(
            f"the static skills contain more than {MAX_STATIC_SKILL_CHARS:,} characters", "Mark fewer skills as static."
        )
    return skills


def _check_always(node: ConfigNode, tools: Mapping[str, ToolConfig], skills: Iterable[Skill]) -> None:
    """Validate `always`. An op can be checked only if its tool has `operations`, since no listing exists yet."""
    names = [skill.name for skill in skills]
    for item in to_node_list(node):
        name, dot, op = item.as_text().partition(".")
        if name == RESERVED_NAME:
            raise item.build_error(f"the ops of `{name}` are always exposed", "Remove it from `always`.")
        if dot and (not op or "*" in op):
            raise item.build_error(
                f"`{item.as_text()}` is not the name of one op", f"For all of its ops, write `{name}`."
            )
        if (tool := tools.get(name)) is None:
            if name != SKILLS_TOOL:
                raise item.build_error(f"unknown tool `{name}` in `always`", format_suggestion(name, tools, "tools"))
            if dot and op not in names:
                raise item.build_error(f"unknown skill `{op}` in `always`", format_suggestion(op, names, "skills"))
        elif (
            dot and tool.operations is not None and not tool.coarse and op not in (*tool.operations, *tool.op_overrides)
        ):
            message = f"op `{op}` in `always` is not under the `operations` of tool {name}"
            raise item.build_error(message, format_suggestion(op, tool.operations, "enabled ops"))


def _read_context_resources(node: ConfigNode, tools: Mapping[str, ToolConfig]) -> tuple[tuple[str, str], ...]:
    resources = []
    for entry in to_node_list(node):
        if not isinstance(entry.data, dict):
            raise entry.build_type_error("a tool and a URI", "Write each as {tool: docs, uri: 'docs://index'}.")
        mapping = entry.as_mapping("a pinned resource", ("tool", "uri"))
        tool = mapping.require("tool")
        if tool.as_text() not in tools:
            raise tool.build_error(
                f"unknown tool `{tool.as_text()}` in `pinned`", format_suggestion(tool.as_text(), tools, "tools")
            )
        resources.append((tool.as_text(), mapping.require("uri").as_text()))
    if len(resources) > MAX_CONTEXT_RESOURCES:
        raise node.build_error(
            f"more than {MAX_CONTEXT_RESOURCES} pinned resources", "Pin fewer resources; the rest load on demand."
        )
    return tuple(dict.fromkeys(resources))
