"""The ops and the command line of lever-tool-db."""

import csv
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from lever.captool import Call, Flags, LeverError, Tool, escape_control_characters
from lever_tool_db.database import Database, Rows, Table
from lever_tool_db.limits import DEFAULT_ROWS
from lever_tool_db.query import Where

_DESCRIPTION = "Read-only access to chosen tables of a SQLite database."


class Tables(msgspec.Struct):
    tables: list[Table]


def make_tool(path: Path, names: Sequence[str]) -> Tool:
    """Create the tool for these tables of this database, or raise LeverError if they cannot be read."""
    database = Database(path, names)
    tool = Tool("db", _DESCRIPTION)

    @tool.op(read_only=True)
    def tables(call: Call) -> Tables:
        """List the tables of the database, with the name and type of each column."""
        return Tables(database.describe_tables(lambda: call.cancelled))

    @tool.op(read_only=True)
    def read(
        call: Call,
        table: str,
        where: Where | None = None,
        columns: list[str] | None = None,
        limit: Annotated[int, msgspec.Meta(ge=1)] = DEFAULT_ROWS,
    ) -> Rows:
        """Read rows from one table of the database.

        Args:
            table: The name of the table or view.
            where: Conditions by column, all of which must hold. Each is a value (null too), a list of values,
                or operators. For example: {"status": ["new", "paid"], "total": {"gte": 10}, "note": null}
            columns: The columns to return. All of them by default.
            limit: The most rows to return. The result says when there are more.
        """
        return database.read_rows(table, where or {}, columns or [], limit, lambda: call.cancelled)

    return tool


def main() -> None:
    flags = Flags("lever-tool-db", f"{_DESCRIPTION} A lever broker starts it: see broker.tools in lever.yaml.")
    flags.add_argument("--db", required=True, type=Path, metavar="FILE", help="the database; never created or changed")
    flags.add_argument(
        "--tables",
        required=True,
        action="extend",
        type=_parse_table_names,
        metavar="A,B",
        help="the tables and views to expose",
    )
    options = flags.parse_args()
    try:
        tool = make_tool(options.db, options.tables)
    except LeverError as error:
        sys.exit(f"lever-tool-db: {escape_control_characters(error.message)}\n{escape_control_characters(error.hint)}")
    tool.run()


def _parse_table_names(text: str) -> list[str]:
    """Split at commas and line ends. As in CSV, a name that holds a comma goes in double quotes."""
    return [
        name.strip() for row in csv.reader(text.splitlines(), skipinitialspace=True) for name in row if name.strip()
    ]
