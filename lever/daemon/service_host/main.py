"""Runs a service host until it is stopped. Everything started is shut down in reverse order, on every exit path."""

import asyncio
import contextlib
import logging
import secrets
import signal
from collections.abc import Callable
from pathlib import Path

import uvloop

from lever.admin.dispatcher import AdminDispatcher, bind_handler
from lever.admin.request_context import RequestContext
from lever.auth.tokens.jwt import TokenSigner
from lever.common.errors import LeverError
from lever.common.file_locks import acquire_file_lock, lock_directory
from lever.common.limits.calls import INSTANCE_LOCK_TIMEOUT_SECONDS
from lever.common.memory import trim_memory_periodically, tune_memory
from lever.config.paths import get_state_directory
from lever.config.service_host import HostConfig, read_host_config
from lever.daemon.broker_main import listen_for_owner, raise_open_file_limit
from lever.daemon.service_host.connection import InboundBrokerConnection
from lever.daemon.service_host.process_pool import ProcessPool
from lever.daemon.service_host.server import SERVICE_HOST_INSTANCE, ServiceHostServer
from lever.daemon.service_host.tls_acceptor import TlsAcceptor
from lever.protocol.admin.config import APPLY_SECRET_REMOVAL, APPLY_SECRET_SET, REFRESH_CREDENTIALS
from lever.protocol.admin.method import ChangesResponse
from lever.sandbox.process.log_file import RotatingLogFile, configure_logging
from lever.sandbox.process.manager import ProcessManager
from lever.store.secrets import SecretStore
from lever.store.service_host_key import load_link_key
from lever.store.state_monitor import StateMonitor
from lever.store.state_paths import StatePaths
from lever.upstream.credentials.resolver import CredentialResolver
from lever.upstream.supervisor.launcher import ToolLauncher

_log = logging.getLogger(__name__)
ReportFunction = Callable[[str], None]


def run_service_host(path: Path, on_ready: Callable[[HostConfig], None], report: ReportFunction) -> None:
    """Run the service host configured at `path`. `report` receives the result of each SIGHUP."""
    state_paths = StatePaths(get_state_directory(path))
    state_paths.create_directories()
    raise_open_file_limit()
    with (
        acquire_file_lock(state_paths.lock_file, INSTANCE_LOCK_TIMEOUT_SECONDS),
        lock_directory(state_paths.state_directory.parent, INSTANCE_LOCK_TIMEOUT_SECONDS),
    ):
        uvloop.run(_serve_until_stopped(path, state_paths, on_ready, report))


async def _serve_until_stopped(
    path: Path, state_paths: StatePaths, on_ready: Callable[[HostConfig], None], report: ReportFunction
) -> None:
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(signal_number, stopping.set)
    config, key = read_host_config(path), load_link_key(state_paths)
    monitor = StateMonitor()
    monitor.track_files([state_paths.lock_file, state_paths.link_key])
    process_manager, credentials, signer = (
        ProcessManager(state_paths),
        CredentialResolver(SecretStore(state_paths)),
        TokenSigner(secrets.token_bytes(32)),
    )
    configure_logging(state_paths.get_log_path("lever"), credentials.masker)
    pool = ProcessPool(
        ToolLauncher(process_manager, credentials, SERVICE_HOST_INSTANCE, signer.public_key), state_paths
    )
    log = RotatingLogFile(state_paths.get_log_path("lever"), credentials.masker.mask_text)
    server = ServiceHostServer(config, pool, signer, log.write_message)
    loop.add_signal_handler(signal.SIGHUP, lambda: None if stopping.is_set() else _handle_sighup(path, server, report))

    async def refresh_credentials(request: object, context: RequestContext) -> ChangesResponse:
        return {"changes": _reload_config(path, server)}

    async with contextlib.AsyncExitStack() as exit_stack:
        exit_stack.callback(log.close)
        await process_manager.open()
        exit_stack.push_async_callback(process_manager.close)
        exit_stack.push_async_callback(pool.close)
        exit_stack.callback(server.close)
        exit_stack.push_async_callback(
            TlsAcceptor(
                config.listen,
                key.server_context,
                lambda: InboundBrokerConnection(server.admit_broker, credentials.masker.mask_text),
            ).close
        )
        routes = [
            bind_handler(REFRESH_CREDENTIALS, refresh_credentials),
            bind_handler(APPLY_SECRET_SET, refresh_credentials),
            bind_handler(APPLY_SECRET_REMOVAL, refresh_credentials),
        ]
        await listen_for_owner(state_paths, AdminDispatcher(routes, None, monitor.check_state), exit_stack)
        exit_stack.callback(asyncio.create_task(trim_memory_periodically()).cancel)
        tune_memory()
        _log.info("listening on %s port %d", *config.listen)
        on_ready(config)
        await monitor.wait_until_stopped(stopping)
        _log.info("stopping")


def _reload_config(path: Path, server: ServiceHostServer) -> list[str]:
    changes = server.apply_config(read_host_config(path))
    _log.info("config reloaded: %s", "; ".join(changes) or "no changes")
    return changes


def _handle_sighup(path: Path, server: ServiceHostServer, report: ReportFunction) -> None:
    try:
        lines = [f"Read {path.name} again.", *_reload_config(path, server)]
    except LeverError as error:
        _log.error("config reload failed; the previous config remains active: %s", error.message)
        lines = [f"lever: {error}", "The previous config remains active."]
    with contextlib.suppress(OSError):  # the signal may mean that the terminal is gone
        report("\n".join(lines))
