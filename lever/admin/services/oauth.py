"""Admin methods for OAuth logins. The flow runs in the broker, which receives the browser's redirect."""

import asyncio
import importlib
import logging
from dataclasses import dataclass
from typing import Any

from lever.admin.dispatcher import Route, bind_handler
from lever.admin.request_context import RequestContext
from lever.admin.services.agents import require_known_name
from lever.admin.services.config import ConfigService
from lever.common.errors import LeverError, format_error_line
from lever.config.schema import ToolConfig
from lever.protocol.admin.errors import AdminError
from lever.protocol.admin.logins import DELETE_LOGIN, FINISH_LOGIN, START_LOGIN, LoginFinishRequest, LoginStartResponse
from lever.protocol.admin.method import EmptyRequest, MessageResponse, ToolRequest
from lever.upstream.credentials.oauth.callback_server import CallbackReceiver, listen_for_callback
from lever.upstream.credentials.oauth.token_store import delete_login, get_login_deployment
from lever.upstream.credentials.resolver import CredentialResolver

_log = logging.getLogger(__name__)
_AuthorizationFuture = asyncio.Future[tuple[str, CallbackReceiver]]


@dataclass(frozen=True, slots=True)
class _LoginFlow:
    authorization: _AuthorizationFuture
    task: asyncio.Task[LeverError | None]

    async def wait_for_result(self) -> None:
        """Wait for the login, and raise its error if it failed. Cancelling the caller does not cancel the login."""
        await asyncio.wait([self.task])
        if self.task.cancelled():
            raise AdminError("conflict", "this login was ended by a newer one, or by a logout")
        if error := self.task.result():
            raise error


class LoginService:
    def __init__(self, config_service: ConfigService, credentials: CredentialResolver) -> None:
        self._config_service = config_service
        self._credentials = credentials
        self._flows: dict[str, _LoginFlow] = {}  # the latest flow of each tool

    def get_routes(self) -> list[Route]:
        return [
            bind_handler(START_LOGIN, self.start_login),
            bind_handler(FINISH_LOGIN, self.finish_login),
            bind_handler(DELETE_LOGIN, self.delete_login),
        ]

    async def start_login(self, request: ToolRequest, context: RequestContext) -> LoginStartResponse:
        """Start a login, replacing any in progress, and return the URL that the owner must open."""
        tool = request.tool
        require_known_name("tool", tool, self._config_service.config.tools)
        deployment = get_login_deployment(self._config_service.config.tools[tool])
        await self._cancel_login(tool)
        authorization: _AuthorizationFuture = asyncio.get_running_loop().create_future()
        flow = self._flows[tool] = _LoginFlow(
            authorization, asyncio.create_task(self._run_login(deployment, authorization, context))
        )
        futures: list[asyncio.Future[Any]] = [authorization, flow.task]
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        if not authorization.done():
            await flow.wait_for_result()
        return {"url": authorization.result()[0]}

    async def finish_login(self, request: LoginFinishRequest, context: RequestContext) -> MessageResponse:
        if (flow := self._flows.get(request.tool)) is None or not flow.authorization.done():
            raise AdminError("conflict", f"no login to {request.tool} is under way", "Start one first.")
        if request.redirected_url is not None and not flow.authorization.result()[1].submit_url(
            request.redirected_url.strip()
        ):
            message = "that is not the address that this login sent the browser to"
            raise AdminError("invalid_request", message, "Paste all of it, from http:// on.")
        await flow.wait_for_result()
        return {"message": f"Logged in to {request.tool}."}

    async def delete_login(self, request: ToolRequest, context: RequestContext) -> MessageResponse:
        tool = request.tool
        require_known_name("tool", tool, self._config_service.config.tools)
        await self._cancel_login(tool)
        had_login = await asyncio.to_thread(delete_login, self._credentials.secret_store, tool)
        await self._refresh_and_audit(context, tool)
        return {"message": f"Logged out of {tool}." if had_login else f"There is no login for {tool}."}

    async def close(self) -> None:
        for tool in list(self._flows):
            await self._cancel_login(tool)

    async def _cancel_login(self, tool: str) -> None:
        while flow := self._flows.pop(tool, None):  # another may begin during the wait
            flow.task.cancel()
            await asyncio.wait([flow.task])

    async def _run_login(
        self, tool: ToolConfig, authorization: _AuthorizationFuture, context: RequestContext
    ) -> LeverError | None:
        await asyncio.to_thread(
            importlib.import_module, "lever.upstream.credentials.oauth.login_flow"
        )  # `mcp` is slow to import
        from lever.upstream.credentials.oauth.login_flow import log_in

        try:
            secret = self._credentials.read_setting(tool.oauth.client_secret) if tool.oauth.client_secret else None
            async with listen_for_callback(tool.oauth.port) as receiver:
                await log_in(
                    tool,
                    self._credentials.secret_store,
                    client_secret=secret,
                    origin=receiver.origin,
                    show_url=lambda url: authorization.set_result((url, receiver)),
                    wait_for_redirect=receiver.wait_for_redirect,
                )
            await self._refresh_and_audit(context, tool.name)
        except LeverError as error:
            _log.warning("the login to %s failed: %s", tool.name, format_error_line(error))
            return error
        return None

    async def _refresh_and_audit(self, context: RequestContext, tool: str) -> None:
        await self._config_service.refresh_credentials(EmptyRequest(), context)
        context.audit_after(tool=tool)
