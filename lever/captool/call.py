"""The call context that an op receives. It is safe to use from the event loop and from a thread."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from lever.protocol.captool import OWNER_CALLER_NAME


class Refused(Exception):
    """Raise this in an op to refuse the call. The agent reads the message, so it must not contain host paths or
    secrets.
    """


@dataclass(frozen=True, slots=True)
class Call:
    """A verified call. An op gets one by having a parameter of this type."""

    agent: str
    """The caller, as its token names it."""
    folder: Path
    """The caller's directory on the host. The agent can write there, links included."""
    _report_progress: Callable[[float, float | None, str | None], None] = field(repr=False)
    _cancel_event: threading.Event = field(repr=False)

    @property
    def for_owner(self) -> bool:
        """Whether the caller is the owner, through `lever call` or the console."""
        return self.agent == OWNER_CALLER_NAME

    @property
    def cancelled(self) -> bool:
        """Whether the call was cancelled. A thread cannot be interrupted, so a synchronous op must poll this."""
        return self._cancel_event.is_set()

    def wait_cancelled(self, seconds: float) -> bool:
        """Block until the call is cancelled or `seconds` have passed. Return `cancelled`."""
        return self._cancel_event.wait(seconds)

    def progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        """Report progress, if the caller requested it. A report whose `done` has not increased is dropped."""
        self._report_progress(done, total, message)
