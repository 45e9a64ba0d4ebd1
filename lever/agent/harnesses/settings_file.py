"""A harness's settings file. It is never written if it cannot be parsed or has not changed."""

import copy
import stat
from pathlib import Path
from typing import Any, Protocol, TypeVar

from lever.agent.state_directory import read_file_with_limit
from lever.common.errors import LeverError
from lever.common.files import write_atomic
from lever.common.limits.agent import MAX_HARNESS_FILE_BYTES
from lever.protocol.gateway_url import contains_gateway_url

_Section = TypeVar("_Section", dict[str, Any], list[Any])
_BOM = "\ufeff"
_REPAIR_HINT = (
    "Repair it and run `lever-agent boot` again, or name other harnesses with --harness. The file was not modified."
)


class SettingsFormat(Protocol):
    def loads(self, text: str, /) -> Any: ...

    def rewrite_text(self, text: str, old: dict[str, Any], new: dict[str, Any], /) -> str: ...


class SettingsFile:
    """A parsed settings file. Modify `values` in place, then call `render` and `save`."""

    def __init__(self, path: Path, file_format: SettingsFormat) -> None:
        self.path = path
        self._format = file_format
        try:
            self.text = (read_file_with_limit(path, MAX_HARNESS_FILE_BYTES) or b"").decode()
            self._saved_values = file_format.loads(self.text.removeprefix(_BOM))
            self.values: dict[str, Any] = copy.deepcopy(self._saved_values)
        except UnicodeDecodeError:
            raise LeverError(f"{path} is not saved as UTF-8", _REPAIR_HINT) from None
        except (ValueError, RecursionError) as error:
            raise LeverError(f"{path} cannot be parsed: {error}", _REPAIR_HINT) from None
        if not isinstance(self.values, dict):
            raise LeverError(f"{path} does not contain an object", _REPAIR_HINT)
        self._created_sections: list[tuple[dict[str, Any], str]] = []

    def get_section(self, *keys: str, section_type: type[_Section]) -> _Section:
        """Return the table or list under `keys`. A missing one is created, and is saved only if it becomes
        non-empty.
        """
        parent = self.get_section(*keys[:-1], section_type=dict) if len(keys) > 1 else self.values
        if keys[-1] not in parent:
            parent[keys[-1]] = section_type()
            self._created_sections.append((parent, keys[-1]))
        section = parent[keys[-1]]
        if not isinstance(section, section_type):
            raise LeverError(
                f"{self.path}: {'.'.join(keys)} is not {'a table' if section_type is dict else 'a list'}", _REPAIR_HINT
            )
        return section

    def render(self) -> str:
        """Return the text for `values`. The text is parsed again and compared, so that an editor bug loses no data."""
        for parent, key in reversed(self._created_sections):
            if key in parent and not parent[key]:
                del parent[key]
        if self.values == self._saved_values:
            return self.text
        try:
            text = self._format.rewrite_text(self.text.removeprefix(_BOM), self._saved_values, self.values)
            if _drop_empty_tables(self._format.loads(text)) != _drop_empty_tables(self.values):
                raise ValueError("other settings would change")
        except (ValueError, RecursionError) as error:
            raise LeverError(f"{self.path} has a layout that lever cannot edit: {error}", _REPAIR_HINT) from None
        return _BOM + text if self.text.startswith(_BOM) else text

    def save(self, text: str) -> None:
        """Write `text`. A file with a gateway URL is made private, because anyone who reads the URL can act as the
        agent.
        """
        path = self.path.resolve()  # preserves a symlink into the user's dotfiles
        old_mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else 0o600
        mode = old_mode & 0o700 if contains_gateway_url(text) else old_mode
        if text != self.text:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomic(path, text.encode(), mode)
        elif mode != old_mode:
            path.chmod(mode)


def _drop_empty_tables(table: dict[str, Any]) -> dict[str, Any]:
    """Return `table` without empty tables: in TOML, a table without a header disappears with its last entry."""
    return {key: value for key, value in table.items() if value != {}}
