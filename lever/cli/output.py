"""All output of the command line.

Text may come from an agent or a tool, so all of it passes through `escape_control_characters`, and JSON is plain
ASCII.
"""

import json
from collections.abc import Sequence

import click

from lever.common.errors import LeverError
from lever.common.text import escape_control_characters


def print_line(line: str = "", *, color: str | None = None, bold: bool = False) -> None:
    """Print one line. Colour is dropped unless it goes to a terminal."""
    text = escape_control_characters(line)
    click.echo(click.style(text, fg=color, bold=bold or None) if color or bold else text)


def print_stderr(text: str) -> None:
    """Print `text`, which is not part of a command's result, to standard error."""
    for line in text.split("\n"):
        click.echo(escape_control_characters(line), err=True)


def print_error(error: LeverError) -> None:
    """Print the message and hint of `error`."""
    print_stderr(f"lever: {error}")


def print_json(value: object) -> None:
    """Print a value as one line of JSON."""
    click.echo(json.dumps(value))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """Print rows in aligned columns. The first row is the heading."""
    cells = [["-" if cell is None else escape_control_characters(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for index, row in enumerate(cells):
        print_line("  ".join(map(str.ljust, row, widths)).rstrip(), bold=index == 0)


def format_count(count: int, noun: str) -> str:
    """Format `count` with `noun`, such as `1 tool` or `2 tools`."""
    return f"{count} {noun}{'' if count == 1 else 's'}"
