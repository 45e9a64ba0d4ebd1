"""The audit log under write errors and SIGKILL, which need a separate process."""

import asyncio
import signal
import subprocess
import sys

from lever.common.errors import Reason
from lever.store.audit.log import AuditLog, query_records
from tests.unit.store.conftest import db, state_paths  # noqa: F401

# ruff: noqa: F811

NOW = 1_800_000_000


def run_script(state_paths, body):
    prelude = f"""
import asyncio, os, pathlib, resource, signal
from lever.store.audit.log import AuditLog
from lever.store.database import StoreError, open_database
from lever.store.state_paths import StatePaths
log = AuditLog(open_database(StatePaths(pathlib.Path({str(state_paths.state_directory)!r}))), 60, 1000)
begin = lambda op: asyncio.run(log.begin_record({NOW}, "worker", "call", "db", op))
"""
    return subprocess.run([sys.executable, "-c", prelude + body], capture_output=True, text=True, timeout=60)


def test_write_error_is_raised_and_later_writes_succeed(state_paths, db):
    body = """
begin("before")
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
try:
    begin("during")
except StoreError:
    print("refused")
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
begin("after")
"""
    assert run_script(state_paths, body).stdout == "refused\n"
    assert [audit_record.op for audit_record in query_records(db)] == ["before", "after"]


def test_a_record_survives_a_kill_and_is_marked_interrupted(state_paths, db):
    audit_log = AuditLog(db, retention_seconds=3600, max_rows=1000)
    asyncio.run(audit_log.begin_record(NOW, "worker", "call", reason=Reason.NO_GRANT))
    assert run_script(state_paths, "begin('read'); os.kill(os.getpid(), signal.SIGKILL)").returncode == -signal.SIGKILL
    audit_log.mark_interrupted()
    assert [record.outcome for record in query_records(db)] == ["refused", "interrupted"]
