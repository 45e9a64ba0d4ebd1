"""The errors of the admin API. A code is stable; a message is not."""

from typing import Literal

from lever.common.errors import LeverError

ErrorCode = Literal[
    "unknown_method",  # no method has this route
    "forbidden",  # the caller's role does not permit the method or one of its arguments
    "invalid_request",  # the body is not JSON, or a field is missing, unknown or invalid
    "store_error",  # the state directory cannot be read or written
    "failed",  # any error that has no more specific code
    "not_found",  # the request names an agent, tool, op, plugin, call or conversation that does not exist
    "conflict",  # the request is valid, but not in the current state
    "unavailable",  # a tool that the method needs is not running
    "invalid_config",  # a config file is invalid, or would be after the change
]

# Every method can return these; a declaration lists only its other codes.
COMMON_ERROR_CODES: tuple[ErrorCode, ...] = ("unknown_method", "forbidden", "invalid_request", "store_error", "failed")


class AdminError(LeverError):
    """An error of an admin method."""

    def __init__(self, code: ErrorCode, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.code = code

    @property
    def http_status(self) -> int:
        return 403 if self.code == "forbidden" else 400

    def to_json(self) -> dict[str, str]:
        return {"cause": self.message, "fix": self.hint, "code": self.code}
