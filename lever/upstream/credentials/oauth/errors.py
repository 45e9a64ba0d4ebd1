"""The login and refresh errors that callers distinguish."""

from lever.common.errors import LeverError


class OAuthTransientError(LeverError):
    """A server returned no usable response; the same request may succeed later."""

    def __init__(self, message: str, retry_seconds: float = 0.0) -> None:
        super().__init__(message, "Check the network and the tool's `url`, then try again.")
        self.retry_seconds = retry_seconds


class OAuthRejectedError(LeverError):
    """A server rejected the request, or returned a response that lever does not accept."""
