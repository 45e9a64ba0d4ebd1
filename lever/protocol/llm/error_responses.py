"""Encode a refusal in a provider's error format, so that a harness displays its message."""

from lever.common.errors import Refusal
from lever.protocol import jsonrpc
from lever.protocol.http_status import LLM_OVERRIDES, get_refusal_status

_ERROR_TYPES_BY_STATUS = {  # the error type for Anthropic and OpenAI, and the one for Google
    400: ("invalid_request_error", "INVALID_ARGUMENT"),
    403: ("permission_error", "PERMISSION_DENIED"),
    413: ("request_too_large", "INVALID_ARGUMENT"),
    424: ("invalid_request_error", "FAILED_PRECONDITION"),
    429: ("rate_limit_error", "RESOURCE_EXHAUSTED"),
}
_TRANSIENT_ERROR_TYPES = ("api_error", "UNAVAILABLE")


def encode_error_response(style: str, refusal: Refusal) -> tuple[int, bytes, bytes]:
    """Return the status, body and header lines for `refusal`."""
    status = get_refusal_status(refusal.reason, LLM_OVERRIDES)
    no_retry_header = b"x-should-retry: false\r\n" if status < 429 else b""
    return (
        status,
        jsonrpc.encode(_build_error_body(style, refusal)),
        b"content-type: application/json\r\n" + no_retry_header,
    )


def encode_error_event(style: str, refusal: Refusal) -> bytes:
    """Return the final event of an interrupted stream."""
    name = b"" if style == "gemini" else b"event: error\n"
    return b"%bdata: %b\n\n" % (name, jsonrpc.encode(_build_error_body(style, refusal)))


def _build_error_body(style: str, refusal: Refusal) -> dict[str, object]:
    status, reason = get_refusal_status(refusal.reason, LLM_OVERRIDES), refusal.reason.value
    message, (kind, google_kind) = (
        f"lever ({reason}): {refusal.error}",
        _ERROR_TYPES_BY_STATUS.get(status, _TRANSIENT_ERROR_TYPES),
    )
    if style == "anthropic":
        return {"type": "error", "error": {"type": kind, "message": message, "reason": reason}}
    if style == "gemini":
        return {"error": {"code": status, "message": message, "status": google_kind, "reason": reason}}
    return {"error": {"message": message, "type": kind, "param": None, "code": reason, "reason": reason}}
