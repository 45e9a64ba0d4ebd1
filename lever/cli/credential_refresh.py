"""Audits a changed secret or login, and applies it in the running broker or else reverts it."""

import asyncio
import contextlib
import math
import os
import time

from lever.cli.instance import Instance
from lever.cli.output import print_line, print_stderr
from lever.common.errors import LeverError
from lever.common.file_locks import acquire_file_lock
from lever.common.limits.cli import SETTLE_TIMEOUT_SECONDS
from lever.config.paths import HOST_FILE
from lever.net.admin_client import build_cli_caller
from lever.protocol.admin.config import APPLY_SECRET_REMOVAL, APPLY_SECRET_SET, REFRESH_CREDENTIALS, SecretChangeRequest
from lever.protocol.admin.method import AdminMethod, ChangesResponse, EmptyRequest
from lever.store.audit.log import AuditLog
from lever.store.database import StoreError, open_database
from lever.store.secrets import SecretStore

_SecretMethod = AdminMethod[SecretChangeRequest, ChangesResponse]


def apply_or_revert(instance: Instance, secret_name: str, previous_ciphertext: bytes | None, message: str) -> None:
    """Report the change of `secret_name` to the broker, then print `message` and the tools that it restarted.

    Raises:
        LeverError: The broker did not confirm. The secret `secret_name` is back at `previous_ciphertext`.
    """
    secret_store = SecretStore(instance.state_paths)
    method = APPLY_SECRET_REMOVAL if secret_store.read_ciphertext(secret_name) is None else APPLY_SECRET_SET
    try:
        changes = _report_change(instance, method, secret_name)
    except LeverError as error:
        secret_store.restore_ciphertext(secret_name, previous_ciphertext)
        with contextlib.suppress(LeverError):  # the broker may have read the new value before the failure
            instance.send_request(REFRESH_CREDENTIALS, EmptyRequest())
        cause = f"the broker did not apply the change, so it was reverted: {error.message}"
        raise LeverError(cause, error.hint) from None
    print_line(message)
    for change in changes:
        print_line(f"  {change}")


def _report_change(instance: Instance, method: _SecretMethod, secret_name: str) -> list[str]:
    request = SecretChangeRequest(name=secret_name)
    while (response := instance.send_if_running(method, request, SETTLE_TIMEOUT_SECONDS)) is None:
        if instance.config_path.name == HOST_FILE:  # a service host has no audit log
            return []
        with instance.suppress_lock_conflict(), acquire_file_lock(instance.state_paths.lock_file, 0):
            asyncio.run(_write_audit_record(instance, method, secret_name))
            return []
    return response["changes"]


async def _write_audit_record(instance: Instance, method: _SecretMethod, secret_name: str) -> None:
    """Write the record directly, because an offline admin method needs a valid config and a secret does not."""
    identity = build_cli_caller(os.getuid()).identity
    try:
        with contextlib.closing(open_database(instance.state_paths)) as db:
            audit = AuditLog(db, retention_seconds=math.inf, max_rows=0)  # only a broker prunes
            await audit.write_record(time.time(), None, str(method.audit_action), by=identity, detail=secret_name)
    except StoreError as error:
        print_stderr(f"warning: the change was not audited: {error.message}")
