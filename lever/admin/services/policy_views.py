"""Read-only admin methods that summarize all agents."""

import json
import time
from collections.abc import Iterable
from typing import Any

from lever.admin.dispatcher import Route, bind_handler
from lever.admin.request_context import RequestContext
from lever.auth.policy.argument_rules import ArgumentRules, dump_argument_rules
from lever.auth.policy.grants import Grant
from lever.auth.tokens.claims import Claims
from lever.common.limits.config import MAX_NEW_ITEMS_PER_TURN, MAX_RETAINED_TURNS
from lever.config.routing import ROUTING_SETTINGS
from lever.config.schema import AgentConfig
from lever.gate.authorizer import Authorizer
from lever.protocol.admin.agents import LIST_AGENTS, LIST_DELEGATIONS, AgentListResponse, DelegationListResponse
from lever.protocol.admin.method import EmptyRequest
from lever.protocol.admin.routing import LIST_ROUTING_SETTINGS, RoutingListResponse


class OverviewService:
    def __init__(self, authorizer: Authorizer) -> None:
        self._authorizer = authorizer

    def get_routes(self) -> list[Route]:
        return [
            bind_handler(LIST_AGENTS, self.list_agents),
            bind_handler(LIST_DELEGATIONS, self.list_delegations),
            bind_handler(LIST_ROUTING_SETTINGS, self.list_routing_settings),
        ]

    async def list_agents(self, request: EmptyRequest, context: RequestContext) -> AgentListResponse:
        """Return each agent's permissions. Its `grants` lists, by tool, the grants that it holds and those that name
        it.
        """
        config, enrolment_times = self._authorizer.config, self._authorizer.agent_store.get_enrolment_times()
        tools = [
            {"name": name, "kind": "tool", "rules": _format_rules(tool.allowed_values)}
            for name, tool in config.tools.items()
        ]
        return {
            "tools": tools + [{"name": name, "kind": "model", "rules": []} for name in config.models],
            "agents": [self._describe_agent(agent, enrolment_times.get(name)) for name, agent in config.agents.items()],
        }

    async def list_delegations(self, request: EmptyRequest, context: RequestContext) -> DelegationListResponse:
        """Return the valid delegations, latest expiry first. A call must match one of `any_of` and all of `all_of`."""
        now = time.time()
        valid_delegations = [
            claims
            for agent in self._authorizer.config.agents
            for claims in self._authorizer.list_valid_delegations(agent, now)
        ]
        return {
            "delegations": [
                _describe_delegation(claims)
                for claims in sorted(valid_delegations, key=lambda delegation: -delegation.expires)
            ]
        }

    async def list_routing_settings(self, request: EmptyRequest, context: RequestContext) -> RoutingListResponse:
        """Return each agent's settings in the form that `set_routing` accepts, and those that only the config
        can set.
        """
        agents = [
            {
                "name": name,
                "settings": get_routing_settings(agent),
                "pinned": [{"tool": tool, "uri": uri} for tool, uri in agent.routing_settings.context_resources],
                "skills": [{"name": skill.name, "static": skill.static} for skill in agent.routing_settings.skills],
            }
            for name, agent in self._authorizer.config.agents.items()
        ]
        return {"agents": agents, "most": {"new_per_turn": MAX_NEW_ITEMS_PER_TURN, "keep_turns": MAX_RETAINED_TURNS}}

    def _describe_agent(self, agent: AgentConfig, renewed_at: float | None) -> dict[str, Any]:
        policy, name = self._authorizer.config.policy, agent.name
        received_grants = (
            grant
            for tool in policy.list_agent_tools(name)
            for grant in policy.get_usable_grants(name, tool)
            if grant.to
        )
        grants: dict[str, list[dict[str, Any]]] = {}
        for grant in (*policy.get_held_grants(name), *received_grants):
            grants.setdefault(grant.tool, []).append(_describe_grant(grant, name))
        return {
            "name": name,
            "state": get_agent_state(
                name in self._authorizer.agent_store.revocation_state.revoked_agents, renewed_at is not None
            ),
            "renewed": renewed_at,
            "read_only": agent.read_only,
            "egress": [
                {"to": f"{'*.' * rule.is_wildcard}{rule.target}", "source": rule.source} for rule in agent.egress
            ],
            "grants": grants,
        }


def get_agent_state(is_revoked: bool, is_enrolled: bool) -> str:
    return "revoked" if is_revoked else "enrolled" if is_enrolled else "not enrolled"


def get_routing_settings(agent: AgentConfig) -> dict[str, Any]:
    values = {key: getattr(agent.routing_settings, key) for key in ROUTING_SETTINGS}
    return values | {"always": sorted(agent.routing_settings.always), "enabled": agent.routing is not None}


def _describe_grant(grant: Grant, agent: str) -> dict[str, Any]:
    return {
        "kind": "receive" if grant.holder != agent else "delegate" if grant.to else "obtain",
        "holder": grant.holder,
        "to": grant.to,
        "ops": None if grant.ops is None else sorted(grant.ops),
        "rules": _format_rules(grant.where),
        "source": grant.source,
        **grant.get_obligations(),
    }


def _describe_delegation(claims: Claims) -> dict[str, Any]:
    summary = {"id": claims.id, "by": claims.by, "to": claims.agent, "tool": claims.tool, "op": claims.op}
    return summary | {
        "expires": claims.expires,
        "any_of": _format_rule_sets(claims.any_of),
        "all_of": _format_rule_sets(claims.all_of),
    }


def _format_rule_sets(rule_sets: Iterable[ArgumentRules]) -> list[list[str]]:
    return [_format_rules(rules) for rules in rule_sets]


def _format_rules(rules: ArgumentRules) -> list[str]:
    """Format `rules` as text, because a browser would round a large number."""
    return [f"{name}: {json.dumps(rule, ensure_ascii=False)}" for name, rule in dump_argument_rules(rules).items()]
