"""The admin method that calls an op as the owner. The gate writes its audit record."""

from typing import NotRequired, TypedDict

from lever.protocol.admin.method import AdminMethod, Request


class CallRequest(Request):
    tool: str
    op: str
    arguments: str = "{}"  # JSON text, which is sent verbatim
    confirmed: bool = False  # required unless the op is labelled read-only


class CallResponse(TypedDict):
    """With `needs_confirmation`, the op did not run and only `label` is set."""

    needs_confirmation: bool
    label: NotRequired[str]
    ok: NotRequired[bool]
    text: NotRequired[str]
    json: NotRequired[str]


CALL_OP = AdminMethod[CallRequest, CallResponse](
    "call", CallRequest, role="owner", cancellable=True, error_codes=("not_found",)
)
