"""Builds the one statement that a read runs.

Nothing from the agent becomes SQL: a name must equal one from the database's schema and is then quoted, and every
value is a bound parameter.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated

import msgspec
from msgspec import UNSET, UnsetType

from lever.captool import Refused
from lever_tool_db.limits import MAX_PATTERN_CHARS, MAX_WHERE_VALUES

Value = str | int | float | bool | None


class Comparison(msgspec.Struct, forbid_unknown_fields=True):
    """Operators, all of which must hold. `like` takes % for any text and _ for one character."""

    eq: Value | UnsetType = UNSET
    ne: Value | UnsetType = UNSET
    lt: str | int | float | UnsetType = UNSET
    lte: str | int | float | UnsetType = UNSET
    gt: str | int | float | UnsetType = UNSET
    gte: str | int | float | UnsetType = UNSET
    like: Annotated[str, msgspec.Meta(max_length=MAX_PATTERN_CHARS)] | UnsetType = UNSET


Where = dict[str, Value | list[Value] | Comparison]

# IS and IS NOT treat null as a value, as JSON does.
_OPERATORS = {"eq": "IS", "ne": "IS NOT", "lt": "<", "lte": "<=", "gt": ">", "gte": ">=", "like": "LIKE"}
_INT64_RANGE = range(-(2**63), 2**63)


def quote_identifier(name: str) -> str:
    # Backticks, because SQLite reads a double-quoted name that it cannot find as a string.
    return "`" + name.replace("`", "``") + "`"


def build_select(table: str, columns: Sequence[str], where: Where, limit: int) -> tuple[str, list[Value]]:
    """Return the statement and its parameters. The caller has checked the names with `check_columns`."""
    predicates: list[str] = []
    values: list[Value] = []
    for column, condition in where.items():
        predicate, operands = _build_condition(column, condition)
        if any(isinstance(operand, int) and operand not in _INT64_RANGE for operand in operands):
            raise Refused(f"where: the number for {column} is beyond SQLite's 64-bit integers.")
        predicates.append(predicate)
        values += operands
    if len(values) > MAX_WHERE_VALUES:
        raise Refused(f"where has {len(values)} values, and the limit is {MAX_WHERE_VALUES}. Split the read.")
    clause = f" WHERE {' AND '.join(predicates)}" if predicates else ""
    return f"SELECT {', '.join(map(quote_identifier, columns))} FROM {quote_identifier(table)}{clause} LIMIT ?", [
        *values,
        limit,
    ]


def check_columns(argument: str, names: Sequence[str] | Mapping[str, object], known_columns: Sequence[str]) -> None:
    unknown = set(names).difference(known_columns)
    if unknown:
        raise Refused(
            f"{argument}: there is no column {min(unknown)!r:.80}. The columns are: {', '.join(known_columns)}"
        )


def _build_condition(column: str, condition: Value | list[Value] | Comparison) -> tuple[str, list[Value]]:
    name = quote_identifier(column)
    if isinstance(condition, list):
        or_null = f" OR {name} IS NULL" if None in condition else ""
        return f"({name} IN ({', '.join('?' * len(condition))}){or_null})", condition
    if not isinstance(condition, Comparison):
        return f"{name} IS ?", [condition]
    operands = {key: value for key, value in msgspec.structs.asdict(condition).items() if value is not UNSET}
    if not operands:
        raise Refused(f"where: give {column} a value, a list, or some of: {', '.join(_OPERATORS)}")
    return " AND ".join(f"{name} {_OPERATORS[key]} ?" for key in operands), list(operands.values())
