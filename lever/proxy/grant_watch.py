"""`POST /grants/next`: a long poll that notifies an agent's gateway when its tools, LLMs or routing change.

The version is a digest of the response, so it stays valid across broker restarts.
"""

import asyncio
import contextlib
import hashlib

import msgspec

from lever.auth.pki.peer import Peer
from lever.common.errors import Reason, Refusal
from lever.common.limits.agent import GRANT_LONG_POLL_SECONDS
from lever.gate.config_holder import ConfigHolder
from lever.gate.token_issuer import TokenIssuer
from lever.protocol import jsonrpc


class GrantWatchRequest(msgspec.Struct, frozen=True):
    seen: str = ""


class GrantWatchHandler:
    def __init__(self, config_holder: ConfigHolder, issuer: TokenIssuer) -> None:
        self._issuer = issuer
        self._changed = asyncio.Event()
        self._closed = False
        config_holder.add_listener(self._wake_waiters)

    def close(self) -> None:
        self._closed = True
        self._wake_waiters(None)

    async def wait_for_change(self, peer: Peer, last_version: str) -> dict[str, object] | Refusal:
        """Return the grants immediately if `last_version` is outdated, and otherwise after the next reload or a
        timeout.
        """
        snapshot = self._get_snapshot(peer)
        if isinstance(snapshot, Refusal) or snapshot["version"] != last_version:
            return snapshot
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(GRANT_LONG_POLL_SECONDS):
                await self._changed.wait()
        return self._get_snapshot(peer)

    def _get_snapshot(self, peer: Peer) -> dict[str, object] | Refusal:
        if self._closed:
            return Refusal(Reason.UNAVAILABLE, "The broker is stopping. Try again later.")
        all_grants = self._issuer.describe_grants(peer)
        if isinstance(all_grants, Refusal):
            return all_grants
        grants = {key: all_grants[key] for key in ("tools", "models", "routing")}
        return {"version": hashlib.sha256(jsonrpc.encode(grants)).hexdigest(), "grants": grants}

    def _wake_waiters(self, tool: str | None) -> None:
        if tool is None:
            self._changed.set()
            self._changed = asyncio.Event()
