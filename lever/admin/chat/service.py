"""Admin methods for the chat page."""

import asyncio

from lever.admin.chat.activity_tracker import ActivitySources
from lever.admin.chat.mentions import list_mentionable_tools, resolve_mentions
from lever.admin.chat.session import ChatSession, check_chat_preconditions
from lever.admin.dispatcher import Route, bind_handler
from lever.admin.request_context import RequestContext
from lever.admin.services.agents import require_known_name
from lever.common.errors import format_error_line
from lever.common.limits.chat import MAX_MESSAGE_CHARS
from lever.common.limits.console import LONG_POLL_TIMEOUT_SECONDS
from lever.gate.authorizer import Authorizer
from lever.gate.config_holder import ConfigHolder
from lever.gate.pipeline import Gate
from lever.protocol.admin.chat import (
    LIST_CHAT_AGENTS,
    LIST_MENTIONS,
    READ_CHAT_EVENTS,
    RESET_CHAT,
    SEND_CHAT_MESSAGE,
    STOP_CHAT_TURN,
    ChatAgentListResponse,
    ChatEventsRequest,
    ChatEventsResponse,
    ChatMessageRequest,
    ChatRequest,
    ChatStatus,
    MentionListResponse,
)
from lever.protocol.admin.errors import AdminError
from lever.protocol.admin.method import EmptyRequest
from lever.proxy.routing.service import RoutingService
from lever.sandbox.process.manager import ProcessManager


class ChatService:
    def __init__(
        self,
        gate: Gate,
        config_holder: ConfigHolder,
        authorizer: Authorizer,
        routing_service: RoutingService,
        process_manager: ProcessManager,
        activity_sources: ActivitySources,
    ) -> None:
        self._authorizer = authorizer
        self._gate, self._routing_service, self._process_manager, self._activity_sources = (
            gate,
            routing_service,
            process_manager,
            activity_sources,
        )
        self._chats: dict[str, ChatSession] = {}
        config_holder.add_listener(self._reauthorize_chats)

    def get_routes(self) -> list[Route]:
        return [
            bind_handler(LIST_CHAT_AGENTS, self.list_chat_agents),
            bind_handler(LIST_MENTIONS, self.list_mentions),
            bind_handler(SEND_CHAT_MESSAGE, self.send_chat_message),
            bind_handler(STOP_CHAT_TURN, self.stop_chat_turn),
            bind_handler(RESET_CHAT, self.reset_chat),
            bind_handler(READ_CHAT_EVENTS, self.read_chat_events),
        ]

    async def list_chat_agents(self, request: EmptyRequest, context: RequestContext) -> ChatAgentListResponse:
        authorizer = self._authorizer
        blockers = {name: check_chat_preconditions(authorizer, name) for name in authorizer.config.agents}
        agents = [
            {"name": name, "ready": not blocker, "why": blocker and format_error_line(blocker)}
            for name, blocker in blockers.items()
        ]
        return {"agents": agents}

    async def list_mentions(self, request: ChatRequest, context: RequestContext) -> MentionListResponse:
        require_known_name("agent", request.agent, self._authorizer.config.agents)
        return {"tools": list_mentionable_tools(self._routing_service.catalogs.get_catalog(request.agent))}

    async def send_chat_message(self, request: ChatMessageRequest, context: RequestContext) -> ChatStatus:
        """Start a turn. An invalid message is rejected here; any later failure is an `error` event."""
        agent = request.agent
        require_known_name("agent", agent, self._authorizer.config.agents)
        if not request.text.strip():
            raise AdminError("invalid_request", "the message is empty")
        if len(request.text) > MAX_MESSAGE_CHARS:
            raise AdminError(
                "invalid_request",
                f"a message has at most {MAX_MESSAGE_CHARS} characters",
                "Put the rest in a file for it.",
            )
        chat = self._get_chat(agent)
        chat.send_message(
            request.text, resolve_mentions(agent, self._routing_service.catalogs.get_catalog(agent), request.mentions)
        )
        return _get_chat_status(chat)

    async def stop_chat_turn(self, request: ChatRequest, context: RequestContext) -> ChatStatus:
        await (chat := self._get_chat(request.agent)).stop_turn()
        return _get_chat_status(chat)

    async def reset_chat(self, request: ChatRequest, context: RequestContext) -> ChatStatus:
        await (chat := self._get_chat(request.agent)).close()
        chat.transcript.clear()
        return _get_chat_status(chat)

    async def read_chat_events(self, request: ChatEventsRequest, context: RequestContext) -> ChatEventsResponse:
        return await self._get_chat(request.agent).transcript.read_events(
            request.after, LONG_POLL_TIMEOUT_SECONDS if request.wait else 0
        )

    async def close(self) -> None:
        await asyncio.gather(*(chat.close() for chat in self._chats.values()))
        for chat in self._chats.values():
            chat.transcript.wake_readers()

    def _get_chat(self, agent: str) -> ChatSession:
        if agent not in self._chats:
            require_known_name("agent", agent, self._authorizer.config.agents)
            self._chats[agent] = ChatSession(
                agent,
                self._gate,
                self._authorizer,
                self._routing_service,
                self._process_manager,
                self._activity_sources,
            )
        return self._chats[agent]

    def _reauthorize_chats(self, tool: str | None) -> None:
        for chat in self._chats.values():
            chat.reauthorize()


def _get_chat_status(chat: ChatSession) -> ChatStatus:
    return {"conversation": chat.transcript.conversation, "state": chat.transcript.state}
