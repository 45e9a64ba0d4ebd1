"""Record the calls of grants with `record`, and serve replays from them.

A call is stored before it is sent, and its response before the caller receives it. If either write fails, the caller
gets a refusal. A replay is looked up under the caller's own name, after normal authorization.
"""

import hashlib
import json
import time

from msgspec import Raw

from lever.common.errors import Reason, Refusal
from lever.common.masking.masker import SecretMasker
from lever.gate.call_context import CallContext
from lever.gate.operation import Operation, Response
from lever.gate.refusals import classify_outcome
from lever.protocol import jsonrpc
from lever.protocol.jsonrpc import JsonRpcMessage
from lever.protocol.mcp import constants, downgrade
from lever.store.database import StoreError
from lever.store.evidence.store import EvidenceStore, RecordedResponse, ReplayKey, ReplayMiss

NOT_REPLAYABLE = Refusal(Reason.BAD_REQUEST, "Only a call to a tool's op can be replayed. Send no Lever-Replay here.")

_CALL_NOT_RECORDED = Refusal(
    Reason.UNAVAILABLE, "The broker can't record this call as evidence, so nothing ran. Tell the owner."
)
_RESPONSE_NOT_RECORDED = Refusal(
    Reason.NOT_RECORDED, "The call was sent, but its answer can't be recorded, so it is withheld. Tell the owner."
)
_UNREADABLE = Refusal(Reason.UNAVAILABLE, "The broker can't use its evidence, so nothing was replayed. Tell the owner.")
_REPLAY_MISS = Refusal(
    Reason.REPLAY_MISS,
    "This conversation has no further recorded answer to that op with those arguments. "
    "To start from the top, send a new Lever-Turn.",
)
_CONVERSATION_TRUNCATED = Refusal(
    Reason.REPLAY_MISS, "The oldest records of this conversation were removed, so it can't be replayed."
)


class EvidenceRecorder:
    """Every operation passed to it must already have an audit record."""

    def __init__(self, store: EvidenceStore, masker: SecretMasker) -> None:
        self._store = store
        self._masker = masker

    async def begin_record(self, operation: Operation, audit_record_id: int) -> Refusal | None:
        """Store the request of `operation`. Return a refusal if it could not be stored."""
        call, request = operation.context, operation.context.request
        arguments = self._masker.restrict_to(call.tool).mask_json(_encode_arguments(call))
        is_resumed = "requestState" in request.values or "inputResponses" in request.values
        try:
            await self._store.begin_record(
                _build_replay_key(call), audit_record_id, time.time(), call.tool, request.op, arguments, is_resumed
            )
        except StoreError:
            return _CALL_NOT_RECORDED
        return None

    async def finish_record(self, operation: Operation, audit_record_id: int, response: Response) -> Response:
        """Store `response`. Return it, or a refusal if it could not be stored."""
        agent, outcome = operation.context.agent, classify_outcome(response)[0]
        recorded_response = self._encode_relayed_response(operation) or (
            None if outcome in ("asked", "cancelled") else _to_recorded_response(operation, response)
        )
        try:
            await self._store.finish_record(agent, audit_record_id, outcome, recorded_response)
        except StoreError:
            self._store.finish_record(agent, audit_record_id, "not_recorded", None)
            return _RESPONSE_NOT_RECORDED
        return response

    def abandon_record(self, operation: Operation, audit_record_id: int, outcome: str) -> None:
        """Close a record that has no response, or only the part of one that was already relayed."""
        relayed_response = self._encode_relayed_response(operation)
        self._store.finish_record(operation.context.agent, audit_record_id, outcome, relayed_response)

    def _encode_relayed_response(self, operation: Operation) -> RecordedResponse | None:
        if not (response := operation.get_relayed_response()):
            return None
        masker = self._masker.restrict_to(operation.context.tool)
        return RecordedResponse("result", masker.mask_json(jsonrpc.encode(response)))

    async def replay(self, call: CallContext) -> Response:
        try:
            recorded_response = await self._store.replay_response(_build_replay_key(call))
        except StoreError:
            return _UNREADABLE
        if isinstance(recorded_response, ReplayMiss):
            return _CONVERSATION_TRUNCATED if recorded_response.is_truncated else _REPLAY_MISS
        fields = jsonrpc.decode_fields(Raw(recorded_response.body))
        if recorded_response.kind == "refusal":
            return Refusal(Reason(jsonrpc.decode_field(fields, "reason")), jsonrpc.decode_field(fields, "error"))
        if recorded_response.kind == "error":
            return JsonRpcMessage(error=fields)
        if recorded_response.is_output_wrapped is not None and not call.request.stateless:
            downgrade.wrap_structured_content(fields, bool(recorded_response.is_output_wrapped))
        return JsonRpcMessage(result=fields)


def _encode_arguments(call: CallContext) -> bytes:
    """Return the arguments as forwarded. Those of a resource or prompt include its name."""
    method, params = call.request.method, call.request.params
    if method == "tools/call":
        return bytes(params.get("arguments", b"{}"))
    if method not in constants.TARGET_PARAM_BY_METHOD:  # a request to a model: its path and body
        return jsonrpc.encode(params)
    return jsonrpc.encode(
        {key: params[key] for key in (constants.TARGET_PARAM_BY_METHOD[method], "arguments") if key in params}
    )


def _build_replay_key(call: CallContext) -> ReplayKey:
    """Return the replay key of `call`, which ignores whitespace, escapes and key order."""
    request = call.request
    prompt_arguments = None if request.method == "tools/call" else request.values.get("arguments") or {}
    canonical = json.dumps([call.tool, request.op, request.arguments, prompt_arguments], sort_keys=True)
    return ReplayKey(call.agent, call.conversation, call.turn, hashlib.sha256(canonical.encode()).digest())


def _to_recorded_response(operation: Operation, response: Response) -> RecordedResponse:
    if isinstance(response, Refusal):
        return RecordedResponse("refusal", jsonrpc.encode(response.to_json()))
    if response.result is None:
        return RecordedResponse("error", jsonrpc.encode(response.error))
    return RecordedResponse("result", jsonrpc.encode(response.result), operation.is_output_wrapped(response.result))
