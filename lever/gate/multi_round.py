"""Calls that take several rounds because the server requests input from a stateless-era client.

The state that the client returns in each round is signed for the agent and the specific call. A handshake-era server
has no rounds: its call stays in flight, *suspended*, while its requests go to the client as one round's response. A
suspended call is active in the gate, so a revocation or its timeout ends it.
"""

import asyncio
import itertools
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from lever.auth.signed_state import StateSigner
from lever.common.limits.calls import MAX_SUSPENDED_CALLS, REQUEST_STATE_TTL_SECONDS, SUSPENDED_RESPONSE_TTL_SECONDS
from lever.gate.call_context import CallContext, ClientChannel
from lever.gate.operation import Attempt, OperationResult, Response
from lever.gate.refusals import INTERNAL_ERROR
from lever.protocol import jsonrpc
from lever.protocol.jsonrpc import JsonRpcMessage, RawFields, RpcError

# Starts the call at the server, with the given channel as its client.
StartFunction = Callable[[ClientChannel], Coroutine[Any, Any, OperationResult]]

_STALE_STATE_MESSAGE = "requestState is not from the last round of this call, or is too old. Start the call again."


class _SignedRequestState(msgspec.Struct, array_like=True):
    expires: float
    suspended_id: str
    server_state: Raw  # the server's own state, or null
    deployment: str  # of that server


class Round(NamedTuple):
    """One request of a call that is in flight at a handshake-era server."""

    context: CallContext
    client: ClientChannel
    attempt: Attempt
    deployment: str


class SuspendedCall:
    """A call in flight at a handshake-era server, and its pending input requests."""

    def __init__(self, current_round: Round, start_call: StartFunction) -> None:
        self.current_round = current_round
        self.suspended_id = ""  # set while it awaits its next round
        self.input_requests: dict[str, tuple[dict[str, object], asyncio.Future[JsonRpcMessage]]] = {}
        self._key_counter = itertools.count(1)
        self._changed = asyncio.Event()
        self.task = asyncio.create_task(start_call(self))
        self.task.add_done_callback(lambda _: self._changed.set())

    def notify(self, frame: JsonRpcMessage) -> None:
        self.current_round.client.notify(frame)

    async def request_input(self, method: str, params: RawFields) -> JsonRpcMessage:
        key, response_future = f"input-{next(self._key_counter)}", asyncio.get_running_loop().create_future()
        self.input_requests[key] = {"method": method, "params": params}, response_future
        self._changed.set()
        try:
            response: JsonRpcMessage = await response_future
        finally:
            self.input_requests.pop(key, None)
        return response

    def resume(self, new_round: Round) -> None:
        """Continue with `new_round`, which contains the input responses."""
        self.current_round, self.suspended_id = new_round, ""
        for key, response in jsonrpc.decode_fields(new_round.context.request.params.get("inputResponses")).items():
            if (input_request := self.input_requests.pop(key, None)) and not input_request[1].done():
                input_request[1].set_result(JsonRpcMessage(result=jsonrpc.decode_fields(response)))

    async def wait_for_update(self) -> None:
        """Wait until the server responds or requests input. Cancelling the round cancels the call."""
        try:
            while not (self.task.done() or self.input_requests):
                self._changed.clear()
                await self._changed.wait()
        except asyncio.CancelledError:
            self.task.cancel()
            raise

    def abandon(self) -> None:
        self.task.cancel()
        for _, response_future in self.input_requests.values():
            if not response_future.done():
                response_future.set_result(
                    JsonRpcMessage(
                        error=jsonrpc.decode_fields(jsonrpc.encode_raw({"code": -1, "message": "Not answered"}))
                    )
                )


class MultiRoundCoordinator:
    def __init__(self, state_signer: StateSigner) -> None:
        self._state_signer = state_signer
        self._suspended_calls: defaultdict[str, dict[str, SuspendedCall]] = defaultdict(dict)

    def is_later_round(self, call: CallContext) -> bool:
        """Return whether `call` carries a `requestState` that this broker sealed for it."""
        return self._unseal_state(call) is not None

    def restore_state(self, call: CallContext, deployment: str) -> str:
        """Verify `requestState` and restore the server's own state. Return the suspended call's id, or "" if there is
        none.

        Raises:
            RpcError: The state is invalid, expired or belongs to another call.
        """
        request = call.request
        signed_state = request.values["requestState"]
        request.params.pop("requestState", None)
        if signed_state is None:
            return ""
        state = self._unseal_state(call)
        if (
            not state
            or state.expires < time.time()
            or (state.suspended_id and state.suspended_id not in self._suspended_calls[call.agent])
        ):
            raise RpcError(jsonrpc.INVALID_PARAMS, _STALE_STATE_MESSAGE)
        if not state.suspended_id and bytes(state.server_state) != b"null":
            if state.deployment != deployment:
                raise RpcError(jsonrpc.INVALID_PARAMS, _STALE_STATE_MESSAGE)
            request.params["requestState"] = state.server_state
        return state.suspended_id

    def seal_server_state(self, call: CallContext, deployment: str, result: RawFields) -> None:
        """Replace the `requestState` in the `result` of a stateless-era server with one that is signed for `call`."""
        result["requestState"] = self._sign_state(call, deployment, "", result.get("requestState", Raw(b"null")))

    async def start_call(self, first_round: Round, start_call: StartFunction) -> Response:
        """Start a call that is suspended if its server requests input. Return the response of `first_round`."""
        suspended_call = SuspendedCall(first_round, start_call)
        suspended_call.task.add_done_callback(lambda _: self._on_call_done(suspended_call))
        return await self._run_round(suspended_call)

    async def resume_call(self, new_round: Round, suspended_id: str) -> Response:
        """Pass the input responses to a suspended call. Raise RpcError if another round has already resumed it."""
        if (suspended_call := self._suspended_calls[new_round.context.agent].pop(suspended_id, None)) is None:
            raise RpcError(jsonrpc.INVALID_PARAMS, _STALE_STATE_MESSAGE)
        suspended_call.resume(new_round)
        return await self._run_round(suspended_call)

    async def _run_round(self, suspended_call: SuspendedCall) -> Response:
        call, _, attempt, deployment = suspended_call.current_round
        await suspended_call.wait_for_update()
        if suspended_call.task.done():
            suspended_call.abandon()
            result = suspended_call.task.result()
            attempt.was_sent = result.was_sent
            return result.response
        suspended_id, suspended_calls = secrets.token_hex(8), self._suspended_calls[call.agent]
        suspended_calls[suspended_id], suspended_call.suspended_id = suspended_call, suspended_id
        if len(suspended_calls) > MAX_SUSPENDED_CALLS:
            suspended_calls.pop(next(iter(suspended_calls))).abandon()
        return JsonRpcMessage(
            result={
                "resultType": jsonrpc.encode_raw("input_required"),
                "inputRequests": jsonrpc.encode_raw(
                    {key: input_request for key, (input_request, _) in suspended_call.input_requests.items()}
                ),
                "requestState": self._sign_state(call, deployment, suspended_id, Raw(b"null")),
            }
        )

    def _on_call_done(self, suspended_call: SuspendedCall) -> None:
        """If no round is waiting for the response, audit it and retain it briefly for the next round."""
        if suspended_call.suspended_id:
            task, suspended_calls = (
                suspended_call.task,
                self._suspended_calls[suspended_call.current_round.context.agent],
            )
            task.get_loop().call_later(
                SUSPENDED_RESPONSE_TTL_SECONDS, _discard_suspended_call, suspended_calls, suspended_call.suspended_id
            )
            response = None if task.cancelled() else INTERNAL_ERROR if task.exception() else task.result().response
            suspended_call.current_round.attempt.amend_outcome(response)

    def _unseal_state(self, call: CallContext) -> _SignedRequestState | None:
        sealed = call.request.values.get("requestState")
        return (
            self._state_signer.verify_state(_build_signing_context(call), sealed.encode(), _SignedRequestState)
            if isinstance(sealed, str)
            else None
        )

    def _sign_state(self, call: CallContext, deployment: str, suspended_id: str, server_state: Raw) -> Raw:
        state = _SignedRequestState(time.time() + REQUEST_STATE_TTL_SECONDS, suspended_id, server_state, deployment)
        return jsonrpc.encode_raw(self._state_signer.sign_state(_build_signing_context(call), state).decode())


def _build_signing_context(call: CallContext) -> tuple[object, ...]:
    request = call.request
    arguments = request.arguments, request.values.get("arguments") or {}
    return "round", call.agent, call.peer.epoch, call.tool, request.op, *arguments


def _discard_suspended_call(suspended_calls: dict[str, SuspendedCall], suspended_id: str) -> None:
    if suspended_call := suspended_calls.pop(suspended_id, None):
        suspended_call.abandon()
