"""Creates `service-host.yaml`, or adds a broker's fingerprint to it while preserving the rest of its text."""

import os
import re
import tempfile
from pathlib import Path

from lever.common.errors import ConfigError, LeverError
from lever.common.files import write_atomic
from lever.config.service_host import read_host_config
from lever.config.yaml_parser import read_text

_CONFIG_TEMPLATE = """\
# A service host runs MCP servers for a broker on another machine. Their credentials stay here.
# After an edit, send SIGHUP to `lever service-host serve`, or start it again.

listen: "{listen}"

# The fingerprints of the brokers that are served. `lever service-host pair FINGERPRINT` adds one.
brokers:

# As under `broker.tools`. No broker can see or use an op that is not in `allow`.
tools:
#  - name: mail
#    command: [mail-mcp-server]
#    env: {{MAIL_TOKEN: {{secret: mail}}}}   # from `lever secret set mail`, run in this directory
#    allow: [search, read]
"""
_BROKERS_KEY = re.compile(r"^brokers *:(?P<flow> *\[)?.*\n(?:(?: *(?:#.*)?\r?\n)*(?P<indent> *)- )?", re.MULTILINE)


def write_new_config(path: Path, listen: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write(_CONFIG_TEMPLATE.format(listen=listen))


def add_broker(path: Path, fingerprint: str) -> bool:
    """Add `fingerprint`, and return whether it is new. The file is written only if nothing else in it changes."""
    old_config = read_host_config(path)
    if fingerprint in old_config.brokers:
        return False
    edited = _insert_fingerprint(read_text(path, path.name), fingerprint).encode()
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.") as temporary_file:
        temporary_file.write(edited)
        temporary_file.flush()
        try:
            new_config = read_host_config(Path(temporary_file.name))
        except ConfigError:
            new_config = old_config
    if (new_config.brokers, new_config.tools, new_config.allow) != (
        old_config.brokers | {fingerprint},
        old_config.tools,
        old_config.allow,
    ):
        raise LeverError(
            f"cannot find where to insert the fingerprint under `brokers` in {path}",
            f"Add {fingerprint} to `brokers` manually.",
        )
    write_atomic(Path(os.path.realpath(path)), edited, path.stat().st_mode & 0o777)
    return True


def _insert_fingerprint(text: str, fingerprint: str) -> str:
    newline = "\r\n" if "\r\n" in text else "\n"
    text += "" if text.endswith("\n") else newline
    if not (match := _BROKERS_KEY.search(text)):
        return f"{text}brokers:{newline}  - {fingerprint}{newline}"
    if match["flow"]:
        remainder = text[match.end("flow") :]
        return (
            f'{text[: match.end("flow")]}"{fingerprint}"{"" if remainder.lstrip().startswith("]") else ", "}{remainder}'
        )
    index = text.index("\n", match.start()) + 1
    return f"{text[:index]}{'  ' if match['indent'] is None else match['indent']}- {fingerprint}{newline}{text[index:]}"
