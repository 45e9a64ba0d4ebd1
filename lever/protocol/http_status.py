"""The HTTP status of a refusal. It is never 401, which would make a harness start a login."""

from collections.abc import Mapping

from lever.common.errors import Reason

# Harnesses repeat a request after 408, 409, 429 or 5xx.
_STATUS_BY_REASON = {
    Reason.BAD_REQUEST: 400,
    Reason.TOO_LARGE: 413,
    Reason.MISCONFIGURED: 424,
    Reason.OVER_LIMIT: 429,
    Reason.OUTCOME_UNKNOWN: 502,
    Reason.UNAVAILABLE: 503,
    Reason.TIMEOUT: 504,
}
_FORBIDDEN = 403

StatusOverrides = Mapping[Reason, int]

# An argument that a grant refuses, such as the model's name, is an invalid request in the providers' APIs.
LLM_OVERRIDES: StatusOverrides = {Reason.ARGUMENT_NOT_ALLOWED: 400}
# For CONNECT, `unavailable` refers to the destination, not to the proxy.
CONNECT_OVERRIDES: StatusOverrides = {Reason.UNAVAILABLE: 502}
# The gateway tells an MCP client only whether the broker is unreachable; the body has the reason.
GATEWAY_OVERRIDES: StatusOverrides = dict.fromkeys(Reason, _FORBIDDEN) | {
    Reason.UNAVAILABLE: 503,
    Reason.OUTCOME_UNKNOWN: 503,
}


def get_refusal_status(reason: Reason, overrides: StatusOverrides | None = None) -> int:
    return (overrides or {}).get(reason) or _STATUS_BY_REASON.get(reason, _FORBIDDEN)
