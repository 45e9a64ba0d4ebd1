"""Creates the files of a new instance, for `lever init` and `lever demo`. No existing file is replaced."""

import contextlib
import json
import os
import re
import sqlite3
from pathlib import Path
from string import Template

from lever.common.files import write_atomic
from lever.config.paths import STATE_DIRECTORY

_SAMPLE_DATABASE_PATH = "data/sample.db"
_GITIGNORE_TEXT = f"{STATE_DIRECTORY}/\n*.ticket\n"

PROVIDER_URLS = {  # by style
    "anthropic": "https://api.anthropic.com",
    "openai": "https://api.openai.com",
    "gemini": "https://generativelanguage.googleapis.com",
}
_LLM_TEMPLATE = Template("""\
  models:             # the key stays on the host; store it with `lever secret set $style`
    - {name: $style, style: $style, url: "$url", key: {secret: $style}}
""")

_CONFIG_TEMPLATE = Template("""\
# After an edit, run `lever check`, then `lever reload`.
name: "$name"
tree: $tree # all that agents may read and write; programs, data and secrets stay outside it

broker:
  jail_port: $port    # where agents connect, on 127.0.0.1
  grant_ttl: 1h       # how long a token lasts
  tools:
    - name: db
      command: [lever-tool-db, --db, $sample, --tables, "users,orders"]
      operations: [tables, read]                  # enabling an op grants it to nobody
      allowed_values: {table: [users, orders]}    # a ceiling on every grant for this tool
$models
manager:
  obtain:             # what this agent may call
    - {tool: db, op: [tables, read]}
$infer$worker""")
_SAMPLE_WORKER_TEXT = """\
  delegate:           # what it may pass on, and to whom
    - {tool: db, op: read, to: [analyst], where: {table: orders}}

workers:              # lever creates each `dir` in the tree, so remove this sample before `tree` names a repository
  - name: analyst     # no grant of its own: it can use only what the manager delegates
    dir: analyst
"""
_DEFAULT_WORKSPACE = "workspace"

_SAMPLE_SQL = """
CREATE TABLE users (id INTEGER PRIMARY KEY, name TEXT NOT NULL);
INSERT INTO users VALUES (1, 'alice'), (2, 'bob');
CREATE TABLE orders (id INTEGER PRIMARY KEY, user_id INTEGER NOT NULL REFERENCES users, item TEXT, cents INTEGER);
INSERT INTO orders VALUES (1, 1, 'kettle', 3400), (2, 2, 'lamp', 5900), (3, 1, 'teapot', 2150);
CREATE TABLE salaries (user_id INTEGER NOT NULL REFERENCES users, cents INTEGER);
INSERT INTO salaries VALUES (1, 7200000), (2, 6800000);
"""


def create_instance_files(
    config_path: Path, port: int, llm_style: str | None = None, workspace: Path | None = None
) -> list[Path]:
    """Create a runnable instance, and return the files written. `config_path` must not exist.

    A worker needs a directory in the workspace. So the sample worker is left out if the workspace has files already,
    or is the owner's choice, `workspace`.
    """
    root = config_path.parent
    default_workspace = root / _DEFAULT_WORKSPACE
    has_sample_worker = not workspace and all(path.name == "analyst" for path in default_workspace.glob("*"))
    (default_workspace / "analyst" if has_sample_worker else root).mkdir(parents=True, exist_ok=True)
    written_paths = []
    for name, content in {
        _SAMPLE_DATABASE_PATH: _build_sample_database(),
        ".gitignore": _GITIGNORE_TEXT.encode(),
    }.items():
        if not os.path.lexists(path := root / name):
            path.parent.mkdir(exist_ok=True)
            write_atomic(path, content, mode=0o644)
            written_paths.append(path)
    # The config is written last, so that a partially failed run can be repeated.
    llm_section = _LLM_TEMPLATE.substitute(style=llm_style, url=PROVIDER_URLS[llm_style]) if llm_style else ""
    llm_grant = f"    - {{tool: {llm_style}, op: infer}}\n" if llm_style else ""
    tree = json.dumps(str(workspace), ensure_ascii=False) if workspace else _DEFAULT_WORKSPACE
    text = _CONFIG_TEMPLATE.substitute(
        name=_derive_instance_name(root),
        tree=tree.ljust(15),
        port=port,
        sample=_SAMPLE_DATABASE_PATH,
        models=llm_section,
        infer=llm_grant,
        worker=_SAMPLE_WORKER_TEXT if has_sample_worker else "",
    )
    write_atomic(config_path, text.encode(), mode=0o644)
    return [config_path, *written_paths]


def _derive_instance_name(root: Path) -> str:
    name = re.sub(r"[^a-z0-9_]+", "-", root.resolve().name.lower()).lstrip("0123456789_-")[:32].rstrip("-")
    return "main" if name in ("", "lever") else name


def _build_sample_database() -> bytes:
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.executescript(_SAMPLE_SQL)
        return database.serialize()
