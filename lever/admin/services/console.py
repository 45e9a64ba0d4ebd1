"""Issues console links and sessions. They are kept in memory, so they end with the broker."""

import time
from collections.abc import Callable

from lever.admin.console_supervisor import ConsoleSupervisor
from lever.admin.dispatcher import Route, bind_handler
from lever.admin.request_context import RequestContext
from lever.auth.console_tokens import ConsoleRole, ConsoleTokenStore
from lever.common.limits import console as limits
from lever.config.schema import Config
from lever.protocol.admin import console as methods
from lever.protocol.admin.method import Caller, EmptyRequest


class ConsoleService:
    def __init__(self, get_config: Callable[[], Config], supervisor: ConsoleSupervisor) -> None:
        self._get_config, self._supervisor = get_config, supervisor
        self._links = ConsoleTokenStore(limits.LINK_TTL_SECONDS, limits.MAX_LINKS)
        self._sessions = ConsoleTokenStore(limits.SESSION_TTL_SECONDS, limits.MAX_SESSIONS)

    def get_routes(self) -> list[Route]:
        return [
            bind_handler(methods.CREATE_CONSOLE_LINK, self.create_link),
            bind_handler(methods.SIGN_IN, self.sign_in),
            bind_handler(methods.LIST_SESSIONS, self.list_sessions),
        ]

    async def close(self) -> None:
        await self._supervisor.close()

    async def create_link(
        self, request: methods.ConsoleLinkRequest, context: RequestContext
    ) -> methods.ConsoleLinkResponse:
        """Start the console if necessary, and return a link that starts one session."""
        role: ConsoleRole = "viewer" if request.viewer else "owner"
        port = await self._supervisor.ensure_running(self._get_config().broker.console_port)
        with context.audit_before(detail=f"link for the role {role}"):
            url = f"http://127.0.0.1:{port}/enter/{self._links.issue_token(role, time.time())}"
        return {"url": url, "role": role, "port": port, "expires_in": limits.LINK_TTL_SECONDS}

    async def sign_in(self, request: methods.SignInRequest, context: RequestContext) -> methods.SignInResponse:
        if (link := self._links.redeem_token(request.link_token, time.time())) is None:
            return {"token": None}
        with context.for_caller(Caller(link.role)).audit_before(detail=f"sign-in with the role {link.role}"):
            return {"token": self._sessions.issue_token(link.role, time.time())}

    async def list_sessions(self, request: EmptyRequest, context: RequestContext) -> methods.SessionListResponse:
        return {
            "name": self._get_config().name,
            "sessions": [
                {"digest": digest, "role": record.role, "expires": record.expires}
                for digest, record in self._sessions.records.items()
            ],
        }
