"""The console's copy of the broker's session table.

The broker stores the sessions, so they survive a restart of this process. Bearer tokens are checked against the copy,
so an unauthenticated API request never reaches the broker.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable

from lever.auth.console_tokens import TOKEN_PATTERN, hash_token
from lever.console.broker_client import BrokerClient
from lever.protocol.admin.console import LIST_SESSIONS, SIGN_IN, SessionRecord, SignInRequest
from lever.protocol.admin.method import EmptyRequest


class SessionCache:
    def __init__(self, broker: BrokerClient) -> None:
        self.instance_name = ""
        self._broker = broker
        self._sessions: dict[str, SessionRecord] = {}  # by digest
        self._sign_in_lock = asyncio.Lock()

    async def load(self) -> None:
        response = await self._broker.call_method(LIST_SESSIONS, EmptyRequest())
        self.instance_name = response["name"]
        self._sessions = {session["digest"]: session for session in response["sessions"]}

    def find_session(self, authorization: str) -> SessionRecord | None:
        """Return the unexpired session for the value of an Authorization header."""
        scheme, _, token = authorization.partition(" ")
        session = self._sessions.get(hash_token(token)) if scheme.lower() == "bearer" else None
        return session if session and time.time() < session["expires"] else None

    async def sign_in(self, link_token: str, is_disconnected: Callable[[], Awaitable[bool]]) -> str | None:
        """Redeem `link_token` and return a session token, or None if the link is not valid.

        This is the only input of an unauthenticated peer that reaches the broker: one well-formed token at a time.
        """
        if not TOKEN_PATTERN.fullmatch(link_token):
            return None
        async with self._sign_in_lock:
            if await is_disconnected():
                return None
            token = (await self._broker.call_method(SIGN_IN, SignInRequest(link_token=link_token)))["token"]
            if token is not None:
                await self.load()
            return token
