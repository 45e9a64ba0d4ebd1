"""Adds what a tool's sandbox blocked to the error of a failed call."""

from lever.common.errors import Refusal
from lever.gate.operation import Operation
from lever.protocol import jsonrpc
from lever.protocol.jsonrpc import JsonRpcMessage
from lever.sandbox.tool.denials import SandboxMonitor


def add_denials(operation: Operation, monitor: SandboxMonitor, response: JsonRpcMessage) -> JsonRpcMessage:
    """Return `response`, with the explanations appended if it is an error. The server's own content is kept."""
    if response.error is not None:
        message = jsonrpc.decode_field(response.error, "message")
        if isinstance(message, str) and (explanation := _explain_failure(operation, monitor, message)):
            response.error["message"] = jsonrpc.encode_raw(f"{message}\n{explanation}")
    elif response.result and "isError" in response.result and jsonrpc.decode_field(response.result, "isError") is True:
        try:
            blocks = jsonrpc.decode_items(response.result.get("content", b"[]"))
        except (ValueError, RecursionError):
            return response
        texts = (jsonrpc.decode_field(jsonrpc.decode_fields(block), "text") for block in blocks)
        if explanation := _explain_failure(
            operation, monitor, "\n".join(text for text in texts if isinstance(text, str))
        ):
            response.result["content"] = jsonrpc.encode_raw([*blocks, {"type": "text", "text": explanation}])
    return response


def add_violation(monitor: SandboxMonitor | None, refusal: Refusal) -> Refusal:
    """Return `refusal`, naming the limit if the tool's process was killed for exceeding one."""
    explanation = monitor and monitor.explain_violation()
    return Refusal(refusal.reason, f"{refusal.error} {explanation}") if explanation else refusal


def _explain_failure(operation: Operation, monitor: SandboxMonitor, error_text: str) -> str:
    explanations = monitor.explain_failure(
        error_text, operation.context.request.arguments or {}, since=operation.started_at
    )
    return "\n".join(f"lever: {explanation}" for explanation in explanations)
