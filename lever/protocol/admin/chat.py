"""Admin methods for the console's chat page."""

from typing import Annotated, Any, TypedDict

from msgspec import Meta

from lever.common.limits.chat import MAX_MENTIONS
from lever.protocol.admin.history import RecordId
from lever.protocol.admin.method import AdminMethod, EmptyRequest, Request


class ChatRequest(Request):
    agent: str


class ChatMessageRequest(ChatRequest):
    text: str
    mentions: Annotated[tuple[str, ...], Meta(max_length=MAX_MENTIONS)] = ()


class ChatEventsRequest(ChatRequest):
    after: RecordId = 0
    wait: bool = True  # if there is no event, wait for a change or a timeout


class ChatStatus(TypedDict):
    conversation: str
    state: str


class ChatEventsResponse(ChatStatus):
    events: list[dict[str, Any]]


class ChatAgentListResponse(TypedDict):
    agents: list[dict[str, Any]]


class MentionListResponse(TypedDict):
    tools: list[dict[str, Any]]


LIST_CHAT_AGENTS = AdminMethod[EmptyRequest, ChatAgentListResponse]("chat_agents", EmptyRequest, role="owner")
LIST_MENTIONS = AdminMethod[ChatRequest, MentionListResponse](
    "chat_mentions", ChatRequest, role="owner", error_codes=("not_found",)
)
READ_CHAT_EVENTS = AdminMethod[ChatEventsRequest, ChatEventsResponse](
    "chat_events", ChatEventsRequest, role="owner", cancellable=True, error_codes=("not_found",)
)
SEND_CHAT_MESSAGE = AdminMethod[ChatMessageRequest, ChatStatus](
    "chat_send", ChatMessageRequest, role="owner", error_codes=("not_found",)
)
STOP_CHAT_TURN = AdminMethod[ChatRequest, ChatStatus](
    "chat_stop", ChatRequest, role="owner", error_codes=("not_found",)
)
RESET_CHAT = AdminMethod[ChatRequest, ChatStatus]("chat_reset", ChatRequest, role="owner", error_codes=("not_found",))
