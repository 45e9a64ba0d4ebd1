"""In-place TOML editing. tomlkit is slow to import and to parse, so it is used only when there is a change."""

import re
import tomllib
from typing import Any

loads = tomllib.loads
_REMOVAL_MARKER = "lever: this heading goes"


def rewrite_text(text: str, old: dict[str, Any], new: dict[str, Any]) -> str:
    """Edit `text`, which encodes `old`, so that it encodes `new`."""
    import tomlkit

    uses_crlf = "\r\n" in text and text.count("\r\n") == text.count("\n")
    document = tomlkit.parse(text.replace("\r\n", "\n") if uses_crlf else text)
    # A table header inserted among dotted keys would capture the keys that follow it.
    dotted_keys = {key.key for key, _ in document.body if key and key.is_dotted()}
    _update_table(document, old, new, dotted_keys, inline=False)
    text = re.sub(rf"^\n?.*# {_REMOVAL_MARKER}$\n?", "", document.as_string(), flags=re.MULTILINE)
    return text.replace("\n", "\r\n") if uses_crlf else text


def _update_table(table: Any, old: dict[str, Any], new: dict[str, Any], dotted_keys: set[str], *, inline: bool) -> None:
    import tomlkit

    for key, value in new.items():
        if key in old and (value is old[key] or value == old[key]):
            continue
        if isinstance(value, dict) and isinstance(old.get(key), dict):
            _update_table(table[key], old[key], value, set(), inline=inline or key in dotted_keys)
        elif isinstance(value, dict) and inline:
            table[key] = tomlkit.inline_table()
            table[key].update(value)
        else:
            table[key] = value
    for key in old.keys() - new.keys():
        _remove_key(table, key)


def _remove_key(table: Any, key: str) -> None:
    """Remove `key`. tomlkit attaches the comments above a header to the previous table, so a table with comments is
    emptied.
    """
    from tomlkit.items import Table

    value = table[key]
    if isinstance(value, Table) and re.search(r"^[ \t]*#", value.as_string(), re.MULTILINE):
        for name in list(value):
            _remove_key(value, name)
        value.comment(_REMOVAL_MARKER)
    else:
        del table[key]
