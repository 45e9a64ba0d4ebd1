import contextlib
import json
import os
import sqlite3
from pathlib import Path
from unittest.mock import Mock

import pytest

from lever.common.errors import LeverError
from lever.store import database
from lever.store.agents import AgentStore
from lever.store.database import (
    MIGRATIONS,
    StoreError,
    fetch_rows,
    open_database,
    open_database_file,
    read_database,
    transaction,
)
from lever.store.instance_keys import load_keys
from lever.store.state_paths import StatePaths

NOW = 1_800_000_000


def test_state_is_private_whatever_the_umask(state_paths):
    umask = os.umask(0)
    try:
        load_keys(state_paths, "shop", NOW)
        with contextlib.closing(open_database(state_paths)):
            modes = {
                path.name: path.stat().st_mode & 0o777
                for path in [state_paths.state_directory, *state_paths.state_directory.iterdir()]
            }
    finally:
        os.umask(umask)
    files = ["lever.db", "lever.db-wal", "lever.db-shm", "keys.json", ".gitignore"]
    assert modes == {".lever-state": 0o700, "logs": 0o700} | dict.fromkeys(files, 0o600)


def test_a_file_blocking_the_state_directory_is_named(state_paths):
    state_paths.state_directory.touch()
    with pytest.raises(LeverError, match=r"cannot set up .*\.lever-state"):
        state_paths.create_directories()


def test_a_newer_store_is_refused_and_left_alone(state_paths, db):
    db.execute("PRAGMA user_version = 99")
    with pytest.raises(StoreError, match=r"format 99(?s:.*)Upgrade lever"):
        open_database(state_paths)
    assert fetch_rows(db, "PRAGMA user_version") == [(99,)]


def test_an_upgrade_keeps_the_data_and_is_all_or_nothing(state_paths, db, monkeypatch):
    AgentStore(db).revoke_agents(["worker"])
    step = "CREATE TABLE added (x)"
    monkeypatch.setattr(database, "MIGRATIONS", (*MIGRATIONS, (step, "not sql")))
    with pytest.raises(StoreError):
        open_database(state_paths)

    monkeypatch.setattr(database, "MIGRATIONS", (*MIGRATIONS, (step,)))
    with contextlib.closing(open_database(state_paths)) as upgraded:
        assert fetch_rows(upgraded, "SELECT * FROM added") == []
        assert AgentStore(upgraded).revocation_state.revoked_agents == {"worker"}


def test_a_damaged_store_is_reported_and_not_replaced(state_paths):
    state_paths.create_directories()
    state_paths.database.write_bytes(b"not a database" * 100)
    with pytest.raises(StoreError, match="backup"):
        open_database(state_paths)
    assert state_paths.database.read_bytes() == b"not a database" * 100


def test_the_store_opens_for_reading_while_another_connection_writes(state_paths, db):
    with transaction(db), contextlib.closing(open_database(state_paths)) as second:
        assert fetch_rows(second, "SELECT count(*) FROM audit") == [(0,)]


def test_only_a_durable_transaction_waits_for_the_disk(db):
    with transaction(db, durable=True):
        assert fetch_rows(db, "PRAGMA synchronous") == [(2,)]
    assert fetch_rows(db, "PRAGMA synchronous") == [(1,)]


def test_keys_are_made_once_for_each_instance(state_paths, tmp_path):
    first, again = load_keys(state_paths, "shop", NOW), load_keys(state_paths, "renamed", NOW + 1)
    other = load_keys(StatePaths(tmp_path / "other"), "shop", NOW)
    assert (again.authority.cert_pem, again.token_key) == (first.authority.cert_pem, first.token_key)
    assert len({first.token_key, first.state_signing_key, other.token_key, other.state_signing_key}) == 4
    assert repr(first.token_key) not in repr(first)


@pytest.mark.parametrize("field", ["ca_key", "ca_cert", "token_key", "seal_key"])
@pytest.mark.parametrize("value", ["00", None])
def test_damaged_keys_are_reported_and_not_replaced(state_paths, field, value):
    load_keys(state_paths, "shop", NOW)
    damaged = json.dumps(json.loads(state_paths.keys.read_text()) | {field: value})
    state_paths.keys.write_text(damaged)
    with pytest.raises(StoreError, match=r"keys\.json is corrupt"):
        load_keys(state_paths, "shop", NOW)
    assert state_paths.keys.read_text() == damaged


def test_version_1_store_is_upgraded_with_its_data(state_paths):
    with contextlib.closing(open_database_file(state_paths, state_paths.database, MIGRATIONS[:1])) as db:
        AgentStore(db).revoke_agents(["worker"])
    with contextlib.closing(open_database(state_paths)) as db:
        assert fetch_rows(db, "PRAGMA user_version") == [(len(MIGRATIONS),)]
        assert AgentStore(db).revocation_state.revoked_agents == {"worker"}
        assert fetch_rows(db, "SELECT * FROM budget_counts") == []


def erase_schema(path):
    path.unlink()
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA journal_mode = WAL")


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b""), erase_schema])
@pytest.mark.parametrize("open_store", [open_database, read_database])
def test_lost_store_is_not_recreated_beside_the_keys(state_paths, damage, open_store):
    load_keys(state_paths, "shop", NOW)
    damage(state_paths.database)
    for _ in range(2):
        with pytest.raises(StoreError, match=r"revocations are unknown(?s:.*)delete .*keys\.json"):
            open_store(state_paths)
    state_paths.keys.unlink()
    open_store(state_paths).close()


@pytest.mark.parametrize(
    "step", ["lever.store.database._configure_and_migrate", "lever.store.instance_keys.write_atomic"]
)
def test_interrupted_first_start_recovers(state_paths, monkeypatch, step):
    with monkeypatch.context() as patch:
        patch.setattr(step, Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            load_keys(state_paths, "shop", NOW)
    load_keys(state_paths, "shop", NOW)
    with contextlib.closing(open_database(state_paths)) as db:
        assert AgentStore(db).revocation_state.revoked_agents == set()
