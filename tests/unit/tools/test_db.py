import contextlib
import sqlite3
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lever.captool.testing import Client
from lever_tool_db import limits, main, make_tool
from lever_tool_db.database import authorize_statement

UNUSUAL_TABLE_NAME = 'we`ird "na,me"; --'
SCHEMA = """
CREATE TABLE users (id INTEGER PRIMARY KEY, name TEXT, age INT, twice INT AS (age * 2));
INSERT INTO users VALUES (1, 'Ann', 30), (2, 'Bob', 40), (3, 'O''Neil', NULL);
CREATE TABLE secrets (id, key);
INSERT INTO secrets VALUES (1, 'hunter2');
CREATE TABLE "we`ird ""na,me""; --" ("select", "a`b ?");
INSERT INTO "we`ird ""na,me""; --" VALUES (1, 2);
CREATE TABLE odd (v);
INSERT INTO odd VALUES (x'00ff'), (9e999), (-9e999), (CAST(x'61e9' AS TEXT)), (9223372036854775807);
CREATE VIRTUAL TABLE search USING fts5(name, content=users, content_rowid=id);
CREATE VIEW keyed AS SELECT upper(name) AS name FROM users JOIN secrets USING (id);
CREATE VIEW nested AS SELECT name, value FROM (SELECT * FROM keyed), json_each('[7]'), secrets;
CREATE VIEW endless AS WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n;
CREATE VIEW wide AS SELECT i, printf('%.*c', 1000000, 'x') AS text, zeroblob(i * 20000000) AS huge FROM endless;
"""
TABLES = ["users", UNUSUAL_TABLE_NAME, "odd", "search", "keyed", "nested", "endless", "wide"]


def create_database(path, script=SCHEMA):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(f"PRAGMA synchronous = OFF; {script}")
    return path


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return create_database(tmp_path_factory.mktemp("db") / "sh op?mode=rw#é%41.db")


@pytest.fixture(scope="module")
def client(path):
    before = path.read_bytes()
    with Client(make_tool(path, TABLES)) as client:
        yield client
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def read_table(client, table, **arguments):
    return client.call("read", {"table": table, **arguments})


def test_both_ops_are_read_only_and_read_names_its_table(client):
    ops = client.ops()
    assert {name: op["annotations"]["readOnlyHint"] for name, op in ops.items()} == {"tables": True, "read": True}
    assert list(ops["read"]["inputSchema"]["properties"]) == ["table", "where", "columns", "limit"]


def test_tables_shows_only_the_chosen_ones(client):
    tables = client.call("tables").value["tables"]
    assert [table["name"] for table in tables] == TABLES
    assert tables[0]["columns"][1] == {"name": "name", "type": "TEXT"}


@pytest.mark.parametrize(
    ("table", "first"),
    [
        ("users", {"id": 1, "name": "Ann", "age": 30, "twice": 60}),
        (UNUSUAL_TABLE_NAME, {"select": 1, "a`b ?": 2}),
        ("search", {"name": "Ann"}),
        ("keyed", {"name": "ANN"}),
        ("nested", {"name": "ANN", "value": 7}),
    ],
)
def test_every_kind_of_table_is_read(client, table, first):
    assert read_table(client, table, where=first).value == {"rows": [first], "truncated": False}


@pytest.mark.parametrize(
    ("where", "ids"),
    [
        ({}, [1, 2, 3]),
        ({"name": "O'Neil"}, [3]),
        ({"name": "x' OR '1'='1"}, []),
        ({"age": None}, [3]),
        ({"id": True}, [1]),
        ({"age": [30, None]}, [1, 3]),
        ({"age": [30, None], "id": 1}, [1]),
        ({"age": []}, []),
        ({"age": {"gt": 30, "lte": 40.5}}, [2]),
        ({"age": {"gte": 30, "lt": 40}}, [1]),
        ({"age": {"eq": None}}, [3]),
        ({"age": {"ne": None}}, [1, 2]),
        ({"age": {"ne": 30}}, [2, 3]),
        ({"name": {"like": "b%"}}, [2]),
        ({"id": list(range(limits.MAX_WHERE_VALUES))}, [1, 2, 3]),
    ],
)
def test_where(client, where, ids):
    assert read_table(client, "users", where=where, columns=["id", "id"]).value["rows"] == [{"id": id} for id in ids]


@pytest.mark.parametrize("table", ["secrets", "sqlite_master", "USERS", "main.users", "users; DROP TABLE users", ""])
def test_another_table_is_refused_regardless_of_the_token(client, table):
    result = read_table(client, table)
    assert result.reason == "tool_refused"
    assert result.error.startswith("table must be one of: users, ")


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ({"columns": ["(SELECT key FROM secrets)"]}, "The columns are: id, name"),
        ({"where": {"1=1 --": 1}}, "The columns are: id, name"),
        ({"where": "id = 1"}, "`where`"),
        ({"where": {"id": {"above": 1}}}, "`above`"),
        ({"where": {"id": {}}}, "give id a value"),
        ({"where": {"id": 2**63}}, "64-bit"),
        ({"where": {"id": [0] * (limits.MAX_WHERE_VALUES + 1)}}, "Split the read"),
        ({"limit": -1}, "`limit`"),
    ],
)
def test_invalid_read_reports_the_error(client, arguments, says):
    result = read_table(client, "users", **arguments)
    assert result.reason == "tool_refused"
    assert says in result.error


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.text("'\"`;-?%\\\0 aé"))
def test_any_text_is_only_a_value_or_an_unknown_name(client, text):
    assert read_table(client, "users", where={"name": text}).value["rows"] == []
    assert "there is no column" in read_table(client, "users", columns=[text]).error


def test_values_that_json_lacks_are_spelled_out(client):
    values = [row["v"] for row in read_table(client, "odd").value["rows"]]
    assert values == [{"base64": "AP8="}, "Infinity", "-Infinity", {"text": "a\ufffd", "base64": "Yek="}, 2**63 - 1]


@pytest.mark.parametrize(
    ("table", "arguments", "count", "truncated"),
    [
        ("users", {"limit": 3}, 3, False),
        ("users", {"limit": 2}, 2, True),
        ("endless", {}, limits.DEFAULT_ROWS, True),
        ("endless", {"limit": 10**30}, limits.MAX_ROWS, True),
        ("wide", {"columns": ["text"]}, 4, True),
    ],
)
def test_rows_and_bytes_are_bounded_and_truncation_is_reported(client, table, arguments, count, truncated):
    value = read_table(client, table, **arguments).value
    assert (len(value["rows"]), value["truncated"], "note" in value) == (count, truncated, truncated)


def test_a_huge_value_is_refused(client):
    assert "Exclude its column" in read_table(client, "wide").error


def test_a_slow_read_is_stopped(client, monkeypatch):
    monkeypatch.setattr(limits, "QUERY_TIMEOUT_SECONDS", 0.05)
    assert "The read took over" in read_table(client, "endless", where={"i": 0}).error


@pytest.mark.parametrize(
    "statement",
    ["SELECT key FROM secrets", "SELECT sql FROM sqlite_master", "DELETE FROM users", "ATTACH '' AS other"],
)
def test_the_authorizer_stops_a_statement_that_does_more(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        authorize_statement(connection, "Users", "SELECT name FROM users", [])
        with pytest.raises(sqlite3.DatabaseError, match=r"prohibited|not authorized"):
            authorize_statement(connection, "users", statement, [])


def test_a_wal_database_is_read_while_it_is_written(tmp_path):
    path = create_database(tmp_path / "wal.db", "PRAGMA journal_mode = WAL; CREATE TABLE T (v)")
    with Client(make_tool(path, ["t"])) as client, contextlib.closing(sqlite3.connect(path)) as writer:
        writer.execute("INSERT INTO t VALUES (1)")
        assert read_table(client, "t").value["rows"] == []
        writer.commit()
        assert read_table(client, "t").value["rows"] == [{"v": 1}]


def test_a_locked_dropped_or_deleted_table_is_refused_without_a_path(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LOCK_TIMEOUT_SECONDS", 0.01)
    path = create_database(tmp_path / "a.db", "CREATE TABLE t (v)")
    with Client(make_tool(path, ["t"])) as client, contextlib.closing(sqlite3.connect(path)) as writer:
        writer.execute("BEGIN EXCLUSIVE")
        assert "locked" in read_table(client, "t").error
        writer.executescript("DROP TABLE t")
        assert "no longer exists" in read_table(client, "t").error
        assert client.call("tables").value == {"tables": []}
        path.unlink()
        assert read_table(client, "t").error == "The database cannot be read. Ask the owner to check the tool's log."
        assert not path.exists()


@pytest.mark.parametrize(
    ("expected_text", "says"),
    [
        (["--db", "none.db", "--tables", "t"], "there is no file at"),
        (["--db", "text.db", "--tables", "t"], "not a database"),
        (["--db", "a.db", "--tables", "t,typo"], "no table or view 'typo'\nChoose from: a,b, broken, t"),
        (["--db", "a.db", "--tables", " ,"], "names no table"),
        (["--db", "a.db", "--tables", "broken"], "cannot read 'broken'"),
        (["-db=a.db", "-tables", ' t, "a,b",', "-tables", "T"], "db is a lever tool, with the ops: tables, read"),
    ],
)
def test_startup_error_is_reported(tmp_path, monkeypatch, expected_text, says):
    create_database(
        tmp_path / "a.db", "CREATE TABLE t (v); CREATE TABLE `a,b` (v); CREATE VIEW broken AS SELECT * FROM gone"
    )
    (tmp_path / "text.db").write_text("id,name\n" * 100)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["lever-tool-db", *expected_text])
    with pytest.raises(SystemExit) as caught:
        main()
    assert says in caught.value.code
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.db", "text.db"]
