"""Admin methods for the broker's lifecycle."""

import asyncio
import os
import time
from typing import Any

from lever import __version__
from lever.admin.dispatcher import Route, bind_handler
from lever.admin.request_context import RequestContext
from lever.admin.services.policy_views import get_agent_state
from lever.admin.services.tool_status import get_tool_status
from lever.common.errors import format_error_line
from lever.config.loader import is_edited
from lever.config.schema import LlmConfig
from lever.gate.authorizer import Authorizer
from lever.gate.catalog import pending_review
from lever.gate.catalog.enabled_ops import find_config_mismatches
from lever.gate.catalog.tool_catalog import ToolCatalog
from lever.gate.config_holder import ConfigHolder
from lever.protocol.admin.lifecycle import GET_STATUS, STOP_BROKER, StatusRequest, StatusResponse
from lever.protocol.admin.method import EmptyRequest, EmptyResponse
from lever.store.audit.log import AuditLog
from lever.store.evidence.store import EvidenceStore, describe_trimmed_evidence
from lever.upstream.llm_providers import check_api_key
from lever.upstream.supervisor.supervisor import Supervisor

_CONFIG_EDITED_WARNING = "the config files differ from the active config; run `lever reload`"


class LifecycleService:
    def __init__(
        self,
        config_holder: ConfigHolder,
        authorizer: Authorizer,
        tool_catalog: ToolCatalog,
        supervisor: Supervisor,
        evidence: EvidenceStore,
        audit: AuditLog,
    ) -> None:
        self.stop_requested = asyncio.Event()
        self._config_holder = config_holder
        self._authorizer = authorizer
        self._tool_catalog = tool_catalog
        self._supervisor = supervisor
        self._evidence = evidence
        self._audit = audit
        self._started_at = time.time()

    def get_routes(self) -> list[Route]:
        return [bind_handler(GET_STATUS, self.get_status), bind_handler(STOP_BROKER, self.stop_broker)]

    async def get_status(self, request: StatusRequest, context: RequestContext) -> StatusResponse:
        if request.wait:
            await self._supervisor.wait_until_settled()
        warnings = [_CONFIG_EDITED_WARNING] if await asyncio.to_thread(is_edited, self._config_holder.config) else []
        config, agent_store = self._config_holder.config, self._authorizer.agent_store
        enrolment_times, revoked_agents = agent_store.get_enrolment_times(), agent_store.revocation_state.revoked_agents
        warnings += filter(None, [self._audit.get_trim_warning(time.time())])
        warnings += map(describe_trimmed_evidence, sorted(self._evidence.trimmed_agents))
        listings = [(tool, self._tool_catalog.get_listing(name)) for name, tool in config.tools.items()]
        warnings += [line for tool, listing in listings if listing for line in find_config_mismatches(tool, listing)]
        for name, tool in config.tools.items():
            warnings += pending_review.list_approval_warnings(
                self._tool_catalog.approved_definitions, tool, self._tool_catalog.list_listings(name)
            )
        return {
            "name": config.name,
            "pid": os.getpid(),
            "version": __version__,
            "url": config.broker.url,
            "started": self._started_at,
            "tools": [get_tool_status(self._config_holder.config, self._supervisor, name) for name in config.tools],
            "models": [self._get_llm_status(llm) for llm in config.models.values()],
            "agents": [
                {"name": name, "state": get_agent_state(name in revoked_agents, name in enrolment_times)}
                for name in config.agents
            ],
            "warnings": warnings,
        }

    async def stop_broker(self, request: EmptyRequest, context: RequestContext) -> EmptyResponse:
        self.stop_requested.set()
        return {}

    def _get_llm_status(self, llm: LlmConfig) -> dict[str, Any]:
        """Return the status of `llm` without contacting the provider: `ready` means that the key is readable."""
        error = check_api_key(self._supervisor.credentials, llm)
        state = {"state": "no key", "error": format_error_line(error)} if error else {"state": "ready", "error": None}
        return {"name": llm.name, "style": llm.style, **state}
