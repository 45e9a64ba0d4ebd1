"""An instance and its agent directories, as written by lever 0.1.0, open with all of their data.

`release-0.1.0.tar.gz` is never regenerated. It holds the instance (`shop/`), three enrolled agent directories
(`agents/`) and that release's own output for the stored records (`expected/`). Its keys and its secret are test values.
"""

import contextlib
import hashlib
import json
import sqlite3
import tarfile
from pathlib import Path

import pytest

from tests.support.instance import find_free_port, run_program
from tests.support.programs import require_program

ARCHIVE = Path(__file__).with_name("release-0.1.0.tar.gz")
ARCHIVED_PORT = "18443"
ARCHIVED_SECRET = b"made-up-key-0123456789abcdef"


class ReleasedInstance:
    """The extracted archive, with its broker port replaced by a free one."""

    def __init__(self, root):
        self.root = root
        with tarfile.open(ARCHIVE) as archive:
            archive.extractall(root, filter="tar")
        port = str(find_free_port())
        for path in (root / "shop/lever.yaml", *root.glob("agents/*/enrolment.json")):
            text = path.read_text()
            path.write_text(text.replace(f":{ARCHIVED_PORT}", f":{port}").replace(f": {ARCHIVED_PORT}", f": {port}"))

    def run_lever(self, *arguments, **options):
        return run_program("lever", *arguments, cwd=self.root / "shop", home=self.root / "home", **options)

    def call_op(self, agent_name, *arguments):
        directory = self.root / "agents" / agent_name
        return run_program(
            "lever-agent", "call", "--dir", directory, *arguments, cwd=self.root, home=self.root, check=False
        )

    def read_expected_records(self, file_name):
        return parse_json_lines((self.root / "expected" / file_name).read_text())

    def connect_database(self):
        return contextlib.closing(sqlite3.connect(self.root / "shop/.lever-state/lever.db"))


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def assert_records_start_with(actual_records, expected_records):
    """Later releases may add fields and records, but keep every value of `expected_records`."""
    assert len(actual_records) >= len(expected_records)
    for actual, expected in zip(actual_records, expected_records, strict=False):
        assert {name: actual[name] for name in expected} == expected


@pytest.fixture
def stopped_instance(tmp_path):
    return ReleasedInstance(tmp_path)


@pytest.fixture(scope="module")
def running_instance(tmp_path_factory):
    require_program("bwrap")
    instance = ReleasedInstance(tmp_path_factory.mktemp("release"))
    instance.run_lever("up")
    yield instance
    instance.run_lever("down")


def test_audit_trail_is_readable_before_first_start(stopped_instance):
    records = parse_json_lines(stopped_instance.run_lever("audit", "--json").stdout)
    assert_records_start_with(records, stopped_instance.read_expected_records("audit.jsonl"))


@pytest.mark.parametrize("table", ["agents", "agent_keys", "delegations", "pins", "budgets", "budget_slots"])
def test_migration_keeps_every_row(stopped_instance, table):
    with stopped_instance.connect_database() as database:
        cursor = database.execute(f"SELECT * FROM {table}")
        columns, expected_rows = ", ".join(f'"{column[0]}"' for column in cursor.description), cursor.fetchall()
    stopped_instance.run_lever("explain", "manager", "db", "read")
    with stopped_instance.connect_database() as database:
        assert expected_rows
        assert database.execute(f"SELECT {columns} FROM {table}").fetchall() == expected_rows


def test_audit_trail_is_complete_after_start(running_instance):
    records = parse_json_lines(running_instance.run_lever("audit", "--json").stdout)
    assert_records_start_with(records, running_instance.read_expected_records("audit.jsonl"))


def test_evidence_is_complete(running_instance):
    records = parse_json_lines(running_instance.run_lever("evidence", "run-7", "--json").stdout)
    assert_records_start_with(records, running_instance.read_expected_records("evidence.jsonl"))


def test_recorded_call_replays(running_instance):
    result = running_instance.call_op(
        "manager", "db", "read", '{"table": "orders"}', "--conversation", "run-7", "--replay"
    )
    assert "kettle" in result.stdout


def test_enrolled_agent_calls_without_new_ticket(running_instance):
    assert "alice" in running_instance.call_op("manager", "db", "read", '{"table": "users"}').stdout


def test_revoked_agent_stays_refused(running_instance):
    result = running_instance.call_op("former", "db", "read", '{"table": "users"}')
    assert result.returncode == 1
    assert "revoked" in result.stdout + result.stderr


def test_stored_secret_reaches_tool_without_sandbox_key(running_instance):
    result = running_instance.call_op("manager", "plain", "get_key_digest")
    assert result.stdout.strip() == hashlib.sha256(ARCHIVED_SECRET).hexdigest()


def test_sandboxed_tool_keeps_home_directory(running_instance):
    assert running_instance.call_op("manager", "notes", "count_calls").stdout.strip() == "2"


def test_disabled_op_stays_disabled(running_instance):
    assert running_instance.call_op("manager", "notes", "list_notes").returncode == 1


def test_installed_plugin_serves_calls(running_instance):
    assert running_instance.call_op("manager", "clock", "now").stdout.strip() == "noon"


def test_jail_keeps_home_and_workspace_files(running_instance):
    result = running_instance.run_lever("run", "manager", "--", "sh", "-c", "cat ~/note /workspace/report.txt")
    assert result.stdout == "kept\nwork\n"
