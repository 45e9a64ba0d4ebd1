"""Debug logging for code that runs at command start-up, where importing `logging` would be a measurable delay."""

import sys


def is_verbose() -> bool:
    """Return whether `--verbose` is active. It cannot be unless `logging` has been imported."""
    logging = sys.modules.get("logging")
    return logging is not None and bool(logging.getLogger("lever").isEnabledFor(logging.DEBUG))


def log_debug(logger_name: str, message: str, *args: object) -> None:
    if is_verbose():
        sys.modules["logging"].getLogger(logger_name).debug(message, *args)


def get_verbose_flags() -> list[str]:
    """Return the arguments that pass this process's verbosity on to a child process."""
    return ["--verbose"] if is_verbose() else []
