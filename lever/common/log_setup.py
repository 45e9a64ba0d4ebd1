"""Configures the standard `logging` module for a lever process.

Every handler formats through `LogFormatter`, so credentials are masked and untrusted text cannot add a log line.
Importing `logging` takes milliseconds, so `lever` imports this module only for `--verbose`; see `lazy_log`.
"""

import logging
import time
from collections.abc import Callable

from lever.common.text import escape_control_characters

_LEVER_LOGGER = logging.getLogger("lever")


class LogFormatter(logging.Formatter):
    """Formats a record as `LEVEL module: message` on one line, followed by its traceback, if any."""

    def __init__(self, mask_text: Callable[[bytes], bytes] = bytes, *, include_time: bool = True) -> None:
        super().__init__()
        self._mask_text = mask_text
        self._include_time = include_time

    def format(self, record: logging.LogRecord) -> str:
        # Text is masked before it is escaped or split, because a credential may span lines.
        lines = [f"{record.levelname} {record.name.removeprefix('lever.')}: {self._mask(record.getMessage())}"]
        if self._include_time:
            lines[0] = f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime(record.created))} {lines[0]}"
        if record.exc_info:
            lines += [f"  {line}" for line in self._mask(self.formatException(record.exc_info)).splitlines()]
        return "\n".join(map(escape_control_characters, lines))

    def _mask(self, text: str) -> str:
        return self._mask_text(text.encode(errors="backslashreplace")).decode(errors="replace")


def enable_verbose_logging() -> None:
    """Enable lever's DEBUG records, and write them to standard error.

    Libraries stay at WARNING, because their debug output can contain credentials that the masker has not seen yet.
    """
    _LEVER_LOGGER.setLevel(logging.DEBUG)
    log_to_stderr()


def log_to_stderr(mask_text: Callable[[bytes], bytes] = bytes) -> None:
    """Replace the log handlers with one that writes to standard error through `mask_text`."""
    logging.basicConfig(handlers=[_create_stderr_handler(mask_text)], force=True)


def log_to_file(
    handler: logging.Handler, mask_text: Callable[[bytes], bytes], *, include_time: bool, echo_if_verbose: bool
) -> None:
    """Replace the log handlers with `handler`, which gets lever's records from INFO up, or from DEBUG if verbose.

    Args:
        include_time: False if `handler` adds its own timestamp.
        echo_if_verbose: With `--verbose`, also write to standard error. False for a background process.
    """
    handler.setFormatter(LogFormatter(mask_text, include_time=include_time))
    handlers = [handler]
    if not _LEVER_LOGGER.isEnabledFor(logging.DEBUG):
        _LEVER_LOGGER.setLevel(logging.INFO)
    elif echo_if_verbose:
        handlers.append(_create_stderr_handler(mask_text))
    logging.basicConfig(handlers=handlers, force=True)


def _create_stderr_handler(mask_text: Callable[[bytes], bytes]) -> logging.Handler:
    handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter(mask_text))
    return handler
