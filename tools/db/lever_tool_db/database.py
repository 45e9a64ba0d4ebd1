"""Reads the chosen tables of one database, regardless of the token.

The file is opened read-only for each call, so a replaced file or a changed schema takes effect immediately and no lock
is held between calls. SQLite's own messages may name paths and other tables, so they go to the log and not to the
agent.
"""

import contextlib
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from lever.captool import MIB, LeverError, Refused, escape_control_characters
from lever_tool_db import limits
from lever_tool_db.query import Where, build_select, check_columns, quote_identifier
from lever_tool_db.values import decode_text, to_json_value

_UNREADABLE_MESSAGE = "The database cannot be read. Ask the owner to check the tool's log."
_MESSAGES_BY_ERROR_CODE = {
    sqlite3.SQLITE_BUSY: "The database is locked by a writer. Try again shortly.",
    sqlite3.SQLITE_INTERRUPT: (
        f"The read took over {limits.QUERY_TIMEOUT_SECONDS:g} s. Narrow `where`, or lower `limit`."
    ),
    sqlite3.SQLITE_TOOBIG: f"A value is over {limits.MAX_VALUE_BYTES // MIB} MiB. Exclude its column with `columns`.",
}


class Column(msgspec.Struct):
    name: str
    type: str


class Table(msgspec.Struct):
    name: str
    columns: list[Column]


class Rows(msgspec.Struct, omit_defaults=True):
    """Query result. `truncated` is true if more rows match, and `note` then explains how to get them."""

    rows: list[dict[str, Any]]
    truncated: bool
    note: str = ""


class Database:
    def __init__(self, path: Path, tables: Sequence[str]) -> None:
        """Check that the file and its tables can be read, or raise LeverError."""
        self._path = path.absolute()
        self._tables = tuple(dict.fromkeys(tables))
        try:
            if not self._path.is_file():
                raise LeverError(f"--db: there is no file at {self._path}", "Pass the path of a SQLite database.")
            with self._open_connection(lambda: False) as connection:
                self._check_tables(connection)
        except (OSError, sqlite3.Error) as error:
            hint = (
                "Pass a SQLite database that you can read. One in WAL mode also needs a directory that you can write."
            )
            raise LeverError(f"--db: cannot read {self._path}: {error}", hint) from None

    def describe_tables(self, is_cancelled: Callable[[], bool]) -> list[Table]:
        """List the configured tables, except any dropped since startup."""
        with _convert_errors_to_refusals(), self._open_connection(is_cancelled) as connection:
            return [Table(name, columns) for name in self._tables if (columns := _list_columns(connection, name))]

    def read_rows(
        self, table: str, where: Where, columns: Sequence[str], limit: int, is_cancelled: Callable[[], bool]
    ) -> Rows:
        if table not in self._tables:
            raise Refused(f"table must be one of: {', '.join(self._tables)}")
        with _convert_errors_to_refusals(), self._open_connection(is_cancelled) as connection:
            known_columns = [column.name for column in _list_columns(connection, table)]
            if not known_columns:
                raise Refused(f"The table {table} no longer exists. Tell the owner.")
            check_columns("columns", columns, known_columns)
            check_columns("where", where, known_columns)
            selected_columns = list(dict.fromkeys(columns)) or known_columns
            limit = min(limit, limits.MAX_ROWS)
            # the extra row shows that there are more
            statement, values = build_select(table, selected_columns, where, limit + 1)
            authorize_statement(connection, table, statement, values)
            with contextlib.closing(connection.execute(statement, values)) as cursor:
                return _collect_rows(cursor, selected_columns, limit)

    @contextlib.contextmanager
    def _open_connection(self, is_cancelled: Callable[[], bool]) -> Iterator[sqlite3.Connection]:
        uri = f"{self._path.as_uri()}?mode=ro"
        with contextlib.closing(sqlite3.connect(uri, uri=True, timeout=limits.LOCK_TIMEOUT_SECONDS)) as connection:
            deadline = time.monotonic() + limits.QUERY_TIMEOUT_SECONDS
            connection.set_progress_handler(
                lambda: is_cancelled() or time.monotonic() > deadline, limits.PROGRESS_CHECK_INSTRUCTIONS
            )
            connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, limits.MAX_VALUE_BYTES)
            connection.text_factory = decode_text
            connection.execute("BEGIN")  # the schema that is checked is the schema that is read
            yield connection

    def _check_tables(self, connection: sqlite3.Connection) -> None:
        listing = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') ORDER BY name"
        existing_tables = [str(name) for (name,) in connection.execute(listing)]
        hint = f"Choose from: {', '.join(existing_tables)}" if existing_tables else "The database is empty; check --db."
        if not self._tables:
            raise LeverError("--tables names no table", hint)
        for table in self._tables:
            if _fold_case(table) not in map(_fold_case, existing_tables):
                raise LeverError(f"--tables: {self._path} has no table or view {table!r}", hint)
            try:
                _list_columns(connection, table)
            except sqlite3.Error as error:
                raise LeverError(
                    f"--tables: cannot read {table!r}: {error}", "Repair it, or remove it from --tables."
                ) from None


def authorize_statement(connection: sqlite3.Connection, table: str, statement: str, values: Sequence[object]) -> None:
    """Have SQLite compile `statement`, and fail unless it only reads `table` (defense in depth).

    The authorizer is off when the statement runs, because a full-text table then reads its own hidden tables.
    """
    connection.set_authorizer(partial(_authorize_read_only, _fold_case(table)))
    try:
        connection.execute(f"EXPLAIN {statement}", values).close()
    finally:
        connection.set_authorizer(None)


def _authorize_read_only(
    table: bytes, action: int, name: str | None, column: str | None, _: str | None, view: str | None
) -> int:
    if action == sqlite3.SQLITE_READ:
        # A view reads other tables. For a table it takes no column from, SQLite does not report the view name.
        allowed = _fold_case(name or "") == table or view is not None or not column
    else:
        allowed = action in (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


def _fold_case(name: str) -> bytes:
    """SQLite ignores the case of ASCII letters in names, and of no others."""
    return name.encode(errors="surrogateescape").lower()


def _list_columns(connection: sqlite3.Connection, table: str) -> list[Column]:
    # Unlike table_info, this lists generated columns. Kind 1 is the hidden columns of a virtual table.
    column_rows = connection.execute(f"PRAGMA table_xinfo({quote_identifier(table)})")
    return [Column(name, str(type)) for _, name, type, *_, kind in column_rows if kind != 1 and isinstance(name, str)]


def _collect_rows(cursor: sqlite3.Cursor, columns: Sequence[str], limit: int) -> Rows:
    rows: list[dict[str, Any]] = []
    size = 0
    for values in cursor:
        if len(rows) == limit:
            limit_hint = f"raise `limit` (at most {limits.MAX_ROWS}) or " if limit < limits.MAX_ROWS else ""
            return Rows(rows, True, f"Stopped at {limit} rows. For the rest, {limit_hint}narrow `where`.")
        row = dict(zip(columns, map(to_json_value, values), strict=True))
        size += len(msgspec.json.encode(row))
        if size > limits.MAX_RESULT_BYTES:
            note = f"Stopped at {limits.MAX_RESULT_BYTES // MIB} MiB. Choose fewer `columns`, or narrow `where`."
            return Rows(rows, True, note)
        rows.append(row)
    return Rows(rows, False)


@contextlib.contextmanager
def _convert_errors_to_refusals() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # the primary code; Python's own errors have none
        if code not in _MESSAGES_BY_ERROR_CODE:
            print(escape_control_characters(f"cannot read the database: {error}"), file=sys.stderr)
        raise Refused(_MESSAGES_BY_ERROR_CODE.get(code, _UNREADABLE_MESSAGE)) from None
