"""Explains what a tool's sandbox blocked, and the setting that allows it.

The broker sees a refused destination itself. It does not see a failed file access or a connection to the sandbox's
own loopback, so those are inferred from a failed call: its arguments and the server's error, against the mounts.
An explanation quotes only paths from those two texts, and never depends on whether such a file exists on the host.
"""

import contextlib
import os
import re
import shlex
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from lever.auth.policy.egress_rules import LOCALHOST, NO_PORT, HostPort, authorize_tunnel, parse_host_port
from lever.common.errors import Refusal
from lever.common.limits import sandboxes as limits
from lever.common.text import escape_control_characters
from lever.config.schema import SandboxConfig
from lever.sandbox.bubblewrap import SandboxSpec
from lever.sandbox.bubblewrap.monitor_handle import Monitor, describe_limit
from lever.sandbox.bubblewrap.mount_options import SYSTEM_DIRECTORIES
from lever.sandbox.process.log_file import RotatingLogFile

_ABSOLUTE_PATH = re.compile(r"""(?:(?<![\w/:.~<*-])|(?<=file://))/[\w.@+~-][^\s'"`<>|:,;()\[\]{}\\]*""")
_MISSING_FILE = re.compile(
    r"no such file|ENOENT|not exist|(file|directory|path) (was )?not found|cannot find|unable to open|can't open", re.I
)
_READ_ONLY = re.compile(r"read-only file system|EROFS|readonly database|unable to open database file", re.I)
_CONNECTION_FAILURE = re.compile(r"refused|unreachable|fetch failed|(not|n't|failed to) connect|connection", re.I)
_LOOPBACK_PORT = re.compile(r"""\b(localhost|127\.0\.0\.1)(?::|[^\n]{0,24}?\bport[ =])([0-9]{2,5})\b""")
_SCHEME_PORTS = {"http": 80, "https": 443}
_PATH_ARGUMENT = re.compile(r"path|file|dir|folder|repo|root|cwd", re.I)
_PRIVATE_DIRECTORIES = ("/proc", "/dev", "/sys", "/run/home")  # the sandbox has its own, or never has them


@dataclass(frozen=True, slots=True)
class Denial:
    blocked: str
    fix: str
    sandbox: SandboxConfig = field(compare=False, repr=False)  # it is obsolete once the tool has another

    def __str__(self) -> str:
        return f"The sandbox blocked {self.blocked}. {self.fix}"


class DenialHistory:
    """The latest distinct denials of one tool, over all its processes."""

    def __init__(self) -> None:
        self._denials: list[Denial] = []

    def add_denial(self, denial: Denial) -> bool:
        """Return whether `denial` is new."""
        is_new = denial not in self.get_denials(denial.sandbox)
        self._denials = [*(other for other in self._denials if other != denial), denial][-limits.DENIALS_PER_TOOL :]
        return is_new

    def get_denials(self, sandbox: SandboxConfig) -> list[Denial]:
        return [denial for denial in self._denials if denial.sandbox == sandbox]


class SandboxMonitor:
    """Records the denials of one process. A `shared` process serves several agents."""

    def __init__(
        self,
        sandbox: SandboxConfig,
        sandbox_spec: SandboxSpec,
        log: RotatingLogFile,
        history: DenialHistory,
        limiter: Monitor,
        *,
        shared: bool,
    ) -> None:
        self._limiter = limiter
        self._sandbox, self._log, self._history, self._shared = sandbox, log, history, shared
        self._writable_by_target = dict.fromkeys(map(Path, SYSTEM_DIRECTORIES), False)
        # A read-only mount of another host path is the empty stand-in for the working directory.
        shown = (
            item
            for item in sandbox_spec.mounts
            if item.writable or not isinstance(item.source, Path) or str(item.source) == item.target
        )
        self._writable_by_target |= {Path(mount.target): mount.writable for mount in shown}
        self._symlinks = sandbox_spec.symlinks
        self._refusal_times: dict[HostPort, float] = {}

    def record_destination(self, target: HostPort) -> None:
        """Record that the broker refused a connection to `target`, or a lookup of its name."""
        self._refusal_times.pop(target, None)
        self._refusal_times[target] = time.time()
        if len(self._refusal_times) > limits.DENIALS_PER_ERROR:
            del self._refusal_times[next(iter(self._refusal_times))]
        self._record(self._describe_destination(target))

    def explain_violation(self) -> str | None:
        """Record and describe the limit on memory or processes for which the process was killed, if any."""
        if (violation := self._limiter.read_violation()) is None:
            return None
        hint = f"The owner can raise the tool's `sandbox.{violation.key}`."
        denial = self._create_denial(f"use above its {describe_limit(violation)}, and killed the process", hint)
        self._record(denial)
        return str(denial)

    def list_denials(self) -> list[str]:
        """Return the latest denials of every process of the tool that has this sandbox's config."""
        return [str(denial) for denial in self._history.get_denials(self._sandbox)]

    def explain_failure(self, error_text: str, arguments: Mapping[str, object], since: float = 0.0) -> list[str]:
        """Return one sentence pair for each denial that may have caused a failure after the time `since`."""
        error_text = error_text[: limits.DENIAL_SCAN_CHARS]
        strings = list(islice(_walk_strings("", arguments), limits.DENIAL_SCAN_PATHS))
        known_text = f"{error_text}\n" + "\n".join(text for _, text in strings)[: limits.DENIAL_SCAN_CHARS]
        refused = [target for target, refused_at in self._refusal_times.items() if refused_at >= since]
        # A shared process may have been refused on behalf of another agent.
        own = (_infer_port(item, known_text) for item in refused if not self._shared or item.host in known_text)
        denials = [self._describe_destination(item) for item in dict.fromkeys(own)]
        inferred = [*self._find_blocked_files(error_text, strings)]
        if not refused and _CONNECTION_FAILURE.search(error_text):
            inferred += self._find_blocked_ports(known_text)
        inferred = list(dict.fromkeys(inferred))[: limits.DENIALS_PER_ERROR]
        for denial in inferred:
            self._record(denial)
        return [str(denial) for denial in (*denials, *inferred)][: limits.DENIALS_PER_ERROR]

    def _record(self, denial: Denial) -> None:
        if self._history.add_denial(denial):
            self._log.write_message(str(denial))

    def _create_denial(self, blocked: str, hint: str) -> Denial:
        blocked, hint = (
            escape_control_characters(
                self._log.mask_text(text.encode(errors="backslashreplace")).decode(errors="replace")
            )
            for text in (blocked, hint)
        )
        return Denial(blocked, hint, self._sandbox)

    def _create_allowable_denial(self, blocked: str, flags: str, key: str) -> Denial:
        return self._create_denial(blocked, f"The owner can allow it with `lever add {flags}`, or the tool's `{key}`.")

    def _describe_destination(self, target: HostPort) -> Denial:
        entry = f"{target.host}:PORT" if target.port == NO_PORT else str(target)
        blocked = f"a connection to {target}"
        if not target.addresses and any(route.matches(target) for route in self._sandbox.egress):
            # The address itself is not shown, since the agent reads this.
            entry, blocked = f"ITS_ADDRESS:{target.port}", f"{blocked}, which is at a local or private address"
        # Listing a destination replaces the default, so the flags repeat it.
        entries = ["*", entry] if self._sandbox.has_default_egress else [entry]
        flags = " ".join(f"--egress {shlex.quote(entry)}" for entry in entries)
        return self._create_allowable_denial(blocked, flags, "egress")

    def _find_blocked_ports(self, text: str) -> Iterator[Denial]:
        for _, port in _LOOPBACK_PORT.findall(text)[: limits.DENIAL_SCAN_PATHS]:
            try:
                targets = [parse_host_port(f"{host}:{port}") for host in (LOCALHOST, "127.0.0.1")]
            except ValueError:
                continue
            if all(isinstance(authorize_tunnel(self._sandbox.egress, target), Refusal) for target in targets):
                yield self._describe_destination(targets[0])

    def _find_blocked_files(self, error_text: str, strings: list[tuple[str, str]]) -> Iterator[Denial]:
        is_write, is_missing = bool(_READ_ONLY.search(error_text)), bool(_MISSING_FILE.search(error_text))
        supplied = [text.removeprefix("file://") for _, text in strings if "\n" not in text]
        paths = [text for text in supplied if text.startswith("/") and (is_write or is_missing or text in error_text)]
        for line in error_text.splitlines():
            if _READ_ONLY.search(line) or _MISSING_FILE.search(line):
                matches = (text.rstrip(".") for text in _ABSOLUTE_PATH.findall(line))
                paths += (text for text in matches if not any(other.startswith(text) for other in supplied))
        checked = [text for text in paths[: limits.DENIAL_SCAN_PATHS] if len(text) <= limits.DENIAL_PATH_CHARS]
        if denials := [denial for text in checked if (denial := self._check_path(text, is_write))]:
            yield from denials
        elif is_write:
            yield self._create_allowable_denial("a write to a read-only path", "--write DIRECTORY", "sandbox.write")
        elif is_missing and self._sandbox.workspace and not self._has_tree_mount():
            relative = (text for name, text in strings if _PATH_ARGUMENT.search(name) and not text.startswith("/"))
            if text := next((text for text in relative if 0 < len(text) <= limits.DENIAL_PATH_CHARS), None):
                yield self._describe_workspace(text)

    def _check_path(self, text: str, is_write: bool) -> Denial | None:
        """Return a denial unless the sandbox has the absolute path `text`, and for `is_write` can write it."""
        path, workspace = Path(os.path.normpath("/" + text.lstrip("/"))), self._sandbox.workspace
        is_alias = path.is_relative_to("/workspace")
        if is_alias and (directory := self._symlinks.get("/workspace")):
            path = directory / path.relative_to("/workspace")
        mounted = next((parent for parent in (path, *path.parents) if parent in self._writable_by_target), None)
        if workspace and (path.is_relative_to(workspace) or (is_alias and mounted is None)):
            is_mounted = mounted is not None and mounted.is_relative_to(workspace)
            return self._check_workspace_path(text, is_mounted, is_write)
        if mounted and (self._writable_by_target[mounted] or not is_write):
            return None
        # Only the first component is looked up, to tell a file path from a URL path such as /v1/users.
        if len(path.parts) < 2 or not os.path.isdir(Path(*path.parts[:2])):
            return None
        if any(map(path.is_relative_to, _PRIVATE_DIRECTORIES)):
            return None
        if is_write:
            flags = f"--write {shlex.quote(os.path.dirname(text))}"
            return self._create_allowable_denial(f"a write to {text}", flags, "sandbox.write")
        return self._create_allowable_denial(f"access to {text}", f"--read {shlex.quote(text)}", "sandbox.read")

    def _check_workspace_path(self, text: str, is_mounted: bool, is_write: bool) -> Denial | None:
        if is_mounted and is_write:
            hint = "It is a protected file or another agent's, or the agent or the tool's access is read-only."
            return self._create_denial(f"a write to {text}", hint)
        if is_mounted:
            return None
        if self._sandbox.has_workspace_access:
            return self._create_denial(f"access to {text}", "The tool has only the calling agent's directory.")
        return self._describe_workspace(text)

    def _describe_workspace(self, text: str) -> Denial:
        return self._create_allowable_denial(f"access to {text} in the workspace", "--workspace", "sandbox.workspace")

    def _has_tree_mount(self) -> bool:
        workspace = self._sandbox.workspace
        return workspace is not None and any(target.is_relative_to(workspace) for target in self._writable_by_target)


def _infer_port(target: HostPort, text: str) -> HostPort:
    """A DNS query has no port, so take it from a URL or a HOST:PORT in `text`, if there is one."""
    if target.port == NO_PORT:
        for scheme, port in re.findall(
            rf"(?:(https?)://|(?<![\w.-])){re.escape(target.host)}(?![\w.-])(?::(\d+))?", text
        ):
            with contextlib.suppress(ValueError):
                return parse_host_port(f"{target.host}:{port or _SCHEME_PORTS.get(scheme)}")
    return target


def _walk_strings(name: str, value: object) -> Iterator[tuple[str, str]]:
    """Yield each string in a JSON value, with the name of the nearest key."""
    if isinstance(value, str):
        yield name, value[: limits.DENIAL_SCAN_CHARS]
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _walk_strings(key, item)
    elif isinstance(value, list):
        for item in value:
            yield from _walk_strings(name, item)
