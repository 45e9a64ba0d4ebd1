"""Writes docs/limits.md from the modules that name the limits."""

import ast
import itertools
import runpy
from pathlib import Path

from lever.common.limits import KIB, MIB

ROOT = Path(__file__).parents[3]
PAGE = ROOT / "docs/limits.md"
_PAGE_HEADER = """# Limits

Every size, count and wait that lever and its tools enforce. A name ends in its unit. None is a setting, unless its
meaning names one. How the broker shares its time is in [Architecture](architecture.md#one-agent-beside-another).

`make docs` writes this page from the source. `make limits` tries the main limits of size, nesting and count from
both sides, on a broker and a gateway whose memory is capped.
"""


def render_page():
    modules = [*sorted(ROOT.glob("lever/common/limits/[a-z]*.py")), *sorted(ROOT.glob("tools/*/*/limits.py"))]
    return "\n".join([_PAGE_HEADER, *map(_render_section, modules)])


def _render_section(path):
    source, values, relative_path = path.read_text(), runpy.run_path(str(path)), path.relative_to(ROOT)
    title = f"The {relative_path.parts[1]} tool" if relative_path.parts[0] == "tools" else f"`{path.stem}`"
    about = values["__doc__"].split(" They live here")[0]
    lines = [
        f"## {title}",
        "",
        f"{about} [Source](../{relative_path})",
        "",
        "| Limit | Value | Meaning |",
        "|---|---|---|",
    ]
    for node in ast.parse(source).body:
        if isinstance(node, ast.Assign):
            names = [name.id for name in ast.walk(node.targets[0]) if isinstance(name, ast.Name)]
            meaning = _read_comment(source.splitlines(), node).replace("|", r"\|")
            assert meaning, f"{relative_path}: {names[0]} needs a comment that says what it limits"
            displayed = ", ".join(_format_value(name, values[name]) for name in names)
            lines.append(f"| {', '.join(f'`{name}`' for name in names)} | {displayed} | {meaning} |")
    return "\n".join([*lines, ""])


def _read_comment(source_lines, node):
    """Return the comment at the end of the assignment `node`, or else the comment lines directly above it."""
    trailing_comment = source_lines[node.end_lineno - 1].partition("  # ")[2]
    lines_above = itertools.takewhile(lambda line: line.startswith("# "), reversed(source_lines[: node.lineno - 1]))
    return trailing_comment or " ".join(line[2:] for line in reversed(list(lines_above)))


def _format_value(name, value):
    if isinstance(value, range):
        return f"{value[0]:,} to {value[-1]:,}"
    units = ()
    if "BYTES" in name:
        units = ((MIB, "MiB"), (KIB, "KiB"))
    elif name.endswith("SECONDS") and value > 120:
        units = ((86400, "d"), (3600, "h"), (60, "min"))
    for size, unit in units:
        if value % size == 0:
            return f"{int(value // size):,} {unit}"
    return f"{value:,}".removesuffix(".0") + (" s" if name.endswith("SECONDS") else "")


if __name__ == "__main__":
    PAGE.write_text(render_page())
