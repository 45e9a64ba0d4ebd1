"""The admin method that previews which entries a message would expose. It changes no conversation."""

import time
from collections.abc import Callable, Mapping

from lever.admin.dispatcher import Route, bind_handler
from lever.admin.request_context import RequestContext
from lever.admin.services.agents import require_known_name
from lever.admin.services.config import ConfigService
from lever.admin.services.tool_probe import ToolProber
from lever.common.errors import LeverError, format_error_line
from lever.common.limits.aggregate import MIN_DISPLAYED_ITEMS
from lever.config.schema import MANAGER, RoutingConfig
from lever.gate.authorizer import Authorizer
from lever.gate.catalog.tool_catalog import ToolCatalog
from lever.protocol.admin.routing import PREVIEW_ROUTING, RoutingPreviewRequest, RoutingPreviewResponse
from lever.proxy.routing.catalog import AgentCatalog
from lever.proxy.routing.ranking import Ranking
from lever.proxy.routing.router import Router
from lever.upstream.mcp.listing import ToolListing

CatalogBuilder = Callable[[str, Mapping[str, ToolListing]], AgentCatalog]


class RoutingPreviewService:
    def __init__(
        self,
        authorizer: Authorizer,
        tool_catalog: ToolCatalog,
        config_service: ConfigService,
        prober: ToolProber,
        router: Router,
        build_catalog: CatalogBuilder,
    ) -> None:
        self._tool_catalog = tool_catalog
        self._authorizer = authorizer
        self._config_service = config_service
        self._prober = prober
        self._router = router
        self._build_catalog = build_catalog

    def get_routes(self) -> list[Route]:
        return [bind_handler(PREVIEW_ROUTING, self.preview_routing)]

    async def preview_routing(self, request: RoutingPreviewRequest, context: RequestContext) -> RoutingPreviewResponse:
        """Route each of `messages` as a new conversation. An agent without `routing` uses the default settings."""
        agent = request.agent
        require_known_name("agent", agent, self._authorizer.config.agents)
        warnings: list[str] = []
        probed_listings = {} if self._config_service.is_serving else await self._probe_tools(agent, warnings)
        catalog = self._build_catalog(agent, probed_listings)
        settings, results, method = catalog.routing or RoutingConfig(), [], None
        if request.messages:
            # so that `elapsed_ms` excludes indexing
            await catalog.rank(self._router, request.messages[0] or "ready", wait=True)
        for message in request.messages:
            started_at = time.perf_counter()
            ranking = await catalog.rank(self._router, message, wait=True)
            selected = {entry.name for entry in catalog.select_entries(ranking, settings)}
            elapsed_ms, method = round((time.perf_counter() - started_at) * 1000, 3), ranking.method
            results.append({"ranked": _build_rows(catalog, ranking, selected), "ms": elapsed_ms})
            if ranking.fallback_reason and ranking.fallback_reason not in warnings:
                warnings.append(ranking.fallback_reason)
        return {
            "agent": agent,
            "routing": catalog.routing is not None,
            "items": len(catalog.entries),
            "settings": _describe_settings(settings),
            "method": method,
            "notes": warnings,
            "results": results,
        }

    async def _probe_tools(self, agent: str, warnings: list[str]) -> dict[str, ToolListing]:
        probed_listings = {}
        for name in self._authorizer.list_agent_tools(agent):
            tool = self._authorizer.config.tools[name]
            try:
                probed_listings[name] = await self._prober.probe_listing(tool)
            except LeverError as error:
                warnings.append(f"{name} did not list its ops: {format_error_line(error)}")
            else:
                self._tool_catalog.approved_definitions.observe_listing(
                    tool, MANAGER if tool.differs_by_agent else "", probed_listings[name]
                )
        return probed_listings


def _build_rows(catalog: AgentCatalog, ranking: Ranking, selected: set[str]) -> list[dict[str, object]]:
    """Return the top entries, padded with unscored ones, followed by the remaining exposed entries."""
    exposed = selected | catalog.always_exposed.keys() if catalog.routing else selected
    scores = {catalog.entries_by_document[item.document].name: item.score for item in ranking.ranked}
    order = [*scores, *(name for name in catalog.entries if name not in scores)]
    displayed = [
        catalog.entries[name] for index, name in enumerate(order) if index < MIN_DISPLAYED_ITEMS or name in exposed
    ]
    return [
        {
            "tool": item.tool,
            "op": item.source.name,
            "score": scores.get(item.name, 0.0),
            "offered": item.name in exposed,
        }
        for item in displayed
    ]


def _describe_settings(settings: RoutingConfig) -> dict[str, object]:
    scalar_keys = ("sensitivity", "new_per_turn", "keep_turns", "discover", "fallback")
    return {key: getattr(settings, key) for key in scalar_keys} | {
        "always": sorted(settings.always),
        "pinned": [{"tool": tool, "uri": uri} for tool, uri in settings.context_resources],
        "skills": [
            {"name": item.name, "description": item.description, "static": item.static} for item in settings.skills
        ],
    }
