"""The admin method that changes an agent's routing without modifying a user-edited file."""

import yaml

from lever.admin.dispatcher import Route, bind_handler
from lever.admin.request_context import RequestContext
from lever.admin.services.config import ConfigService
from lever.admin.services.config_selection import select_routing_changes
from lever.admin.services.policy_views import get_routing_settings
from lever.common.errors import ConfigError
from lever.config.overrides_editor import OverridesEditor
from lever.config.routing import OVERRIDE_KEYS, validate_routing_override
from lever.config.yaml_nodes import format_suggestion
from lever.config.yaml_parser import parse_document
from lever.protocol.admin.errors import AdminError
from lever.protocol.admin.routing import UPDATE_ROUTING_SETTINGS, RoutingUpdateRequest, RoutingUpdateResponse

_LABEL = "settings"


class RoutingSettingsService:
    def __init__(self, config_service: ConfigService) -> None:
        self._config_service = config_service

    def get_routes(self) -> list[Route]:
        return [bind_handler(UPDATE_ROUTING_SETTINGS, self.update_routing_settings)]

    async def update_routing_settings(
        self, request: RoutingUpdateRequest, context: RequestContext
    ) -> RoutingUpdateResponse:
        """Override `settings`, and return the active settings. A null value restores the one from the config."""
        agent = request.agent
        async with self._config_service.overrides_lock:
            config = self._config_service.config
            if agent not in config.agents:
                raise AdminError(
                    "not_found", f"unknown agent {agent!r}", format_suggestion(agent, config.agents, "agents")
                )
            provided = {
                key: value for key, value in request.settings.items() if value is not None or key not in OVERRIDE_KEYS
            }
            try:
                fields = parse_document(yaml.safe_dump(provided), _LABEL).as_mapping("`routing`", OVERRIDE_KEYS)
                validate_routing_override(fields, config.tools, config.agents[agent].routing_settings.skills)
            except ConfigError as error:  # its line number refers to no file
                raise AdminError("invalid_request", error.message.partition(": ")[2], error.hint) from None
            changes: list[str] = []
            if settings := request.settings:
                files = OverridesEditor(config.root).set_routing_overrides(agent, settings)
                changes = await self._config_service.edit_config(
                    context.caller, select_routing_changes(agent, settings), files
                )
                context.audit_after(detail=f"{', '.join(settings)} of {agent}")
        agent_config = self._config_service.config.agents.get(agent, config.agents[agent])
        return {"agent": agent, "settings": get_routing_settings(agent_config), "changes": changes}
