"""A running service host: admits paired brokers, and keeps their connections consistent with its config."""

import math
import secrets
import time
from collections import Counter

from lever.auth.tokens.claims import Claims
from lever.auth.tokens.jwt import TokenSigner
from lever.common.limits.service_host import CALL_TOKEN_TTL_SECONDS, MAX_BROKER_LINKS, UNPAIRED_LOG_INTERVAL_SECONDS
from lever.config.service_host import HostConfig
from lever.daemon.service_host.connection import InboundBrokerConnection
from lever.daemon.service_host.process_pool import ProcessKey, ProcessPool
from lever.daemon.service_host.session import ServiceHostSession
from lever.protocol.jsonrpc import JsonRpcMessage
from lever.upstream.mcp.client import SubscribedUris
from lever.upstream.mcp.transport.base import LogFunction
from lever.upstream.supervisor.runner import ToolRunner

SERVICE_HOST_INSTANCE = "service-host"


class ServiceHostServer:
    def __init__(self, config: HostConfig, pool: ProcessPool, signer: TokenSigner, log_message: LogFunction) -> None:
        self.config = config
        self.log_message = log_message
        self._pool, self._signer = pool, signer
        self._sessions: set[ServiceHostSession] = set()
        self._connection_counts: Counter[str] = Counter()
        self._sessions_by_process: dict[ProcessKey | None, list[ServiceHostSession]] = {}
        self._last_rejection_logged_at = -math.inf
        pool.on_event = self._broadcast_notification
        pool.apply_config(config)

    def admit_broker(self, connection: InboundBrokerConnection, fingerprint: str | None) -> ServiceHostSession | None:
        if fingerprint is None or fingerprint not in self.config.brokers:
            self._log_rejection(f"the key {fingerprint}, which is not under `brokers`")
        elif self._connection_counts[fingerprint] >= MAX_BROKER_LINKS:
            self._log_rejection(f"the broker {fingerprint}, which has {MAX_BROKER_LINKS} links")
        else:
            self._connection_counts[fingerprint] += 1
            self._sessions.add(session := ServiceHostSession(self, connection, fingerprint))
            return session
        return None

    def attach_session(self, session: ServiceHostSession, process_key: ProcessKey) -> ToolRunner:
        runner = self._pool.acquire_runner(process_key)
        self._sessions_by_process.setdefault(process_key, []).append(session)
        return runner

    def remove_session(self, session: ServiceHostSession, *, keep_process: bool) -> None:
        self._sessions.remove(session)
        self._connection_counts[session.broker] -= 1
        if process_key := session.process_key:
            self._sessions_by_process[process_key].remove(session)
            if not self._sessions_by_process[process_key]:
                del self._sessions_by_process[process_key]
                if not keep_process:
                    self._pool.release_runner(process_key)

    def get_subscribed_uris(self, process_key: ProcessKey | None) -> SubscribedUris:
        """Return the union of the subscriptions of the sessions that use the process."""
        return {
            uri: is_stateless
            for session in self._sessions_by_process.get(process_key, ())
            for uri, is_stateless in session.subscribed_uris.items()
        }

    def issue_token(self, agent: str, tool: str, op: str) -> str:
        """Issue a token, signed by this host, for an allowed `op`. A captool tool runs nothing without a token."""
        expires = time.time() + CALL_TOKEN_TTL_SECONDS
        claims = Claims(
            secrets.token_hex(8), SERVICE_HOST_INSTANCE, agent, 0, tool, op, expires, None, 0, None, ({},), ()
        )
        return self._signer.sign(claims)

    def apply_config(self, config: HostConfig) -> list[str]:
        """Close each connection that `config` would not have opened in its current form. Return the changes."""
        old_config, self.config = self.config, config
        changes = [f"restarted {tool}, with new credentials" for tool in self._pool.apply_config(config)]
        for session in list(self._sessions):
            process_key = session.process_key
            if session.broker not in config.brokers:
                session.connection.close("this broker is no longer paired")
            elif process_key and (config.allow.get(process_key.tool), self._pool.find_runner(process_key)) != (
                session.allowlist,
                session.runner,
            ):
                session.connection.close("the tool's config or credentials have changed")
        changes += (f"paired with {broker}" for broker in sorted(config.brokers - old_config.brokers))
        changes += (f"unpaired from {broker}" for broker in sorted(old_config.brokers - config.brokers))
        if config.listen != old_config.listen:
            changes.append("`listen` changes only at the next start")
        return changes

    def close(self) -> None:
        for session in list(self._sessions):
            session.connection.close("the service host is stopping")

    def _broadcast_notification(self, source_key: ProcessKey, frame: JsonRpcMessage) -> None:
        for process_key, sessions in list(self._sessions_by_process.items()):
            if (
                process_key
                and (process_key.tool, process_key.broker) == (source_key.tool, source_key.broker)
                and source_key.agent in ("", process_key.agent)
            ):
                for session in list(sessions):
                    session.forward_notification(frame)

    def _log_rejection(self, peer_description: str) -> None:
        if time.monotonic() - self._last_rejection_logged_at > UNPAIRED_LOG_INTERVAL_SECONDS:
            self._last_rejection_logged_at = time.monotonic()
            self.log_message(f"rejected {peer_description}")
