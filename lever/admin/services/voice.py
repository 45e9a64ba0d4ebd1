"""Admin methods for dictation and text-to-speech. Each call is audited, without its content."""

from pathlib import Path
from typing import Any

from lever.admin.dispatcher import Route, bind_handler
from lever.admin.request_context import RequestContext
from lever.admin.services.manual_calls import OwnerCallService
from lever.common.errors import LeverError
from lever.common.limits.console import MAX_DICTATION_BYTES
from lever.config.tools.workspace_isolation import VOICE_PROGRAMS
from lever.protocol import jsonrpc
from lever.protocol.admin.calls import CallRequest
from lever.protocol.admin.errors import AdminError
from lever.protocol.admin.method import EmptyRequest
from lever.protocol.admin.speech import (
    GET_SPEECH_STATUS,
    SPLIT_SENTENCES,
    SYNTHESIZE_SPEECH,
    TRANSCRIBE_AUDIO,
    AudioRequest,
    AudioResponse,
    SentencesResponse,
    SpeechStatusResponse,
    TextRequest,
    TranscriptionResponse,
)
from lever.upstream.supervisor.runner import RunnerState
from lever.upstream.supervisor.supervisor import Supervisor


class SpeechService:
    def __init__(self, supervisor: Supervisor, calls: OwnerCallService) -> None:
        self._supervisor, self._calls = supervisor, calls

    def get_routes(self) -> list[Route]:
        return [
            bind_handler(GET_SPEECH_STATUS, self.get_speech_status),
            bind_handler(TRANSCRIBE_AUDIO, self.transcribe_audio),
            bind_handler(SPLIT_SENTENCES, self.split_sentences),
            bind_handler(SYNTHESIZE_SPEECH, self.synthesize_speech),
        ]

    async def get_speech_status(self, request: EmptyRequest, context: RequestContext) -> SpeechStatusResponse:
        """Return whether `dictation` and `speech` are available, with the reason for each unavailable one in `why`."""
        reasons = {}
        for feature in VOICE_PROGRAMS:
            try:
                self._find_tool(feature)
            except LeverError as error:
                reasons[feature] = f"{error.message.rstrip('.')}. {error.hint}".strip()
        return {"dictation": "dictation" not in reasons, "speech": "speech" not in reasons, "why": reasons}

    async def transcribe_audio(self, request: AudioRequest, context: RequestContext) -> TranscriptionResponse:
        """Transcribe `audio`, a base64-encoded file."""
        if len(request.audio) > MAX_DICTATION_BYTES:
            raise AdminError(
                "invalid_request",
                f"the recording is over {MAX_DICTATION_BYTES} bytes in base64",
                "Dictate in shorter parts.",
            )
        return {"text": (await self._call_op(context, "dictation", "dictate", audio=request.audio))["text"]}

    async def split_sentences(self, request: TextRequest, context: RequestContext) -> SentencesResponse:
        block = await self._call_op(context, "speech", "sentences", text=request.text)
        return {"sentences": jsonrpc.decode(block["text"])["sentences"]}

    async def synthesize_speech(self, request: TextRequest, context: RequestContext) -> AudioResponse:
        block = await self._call_op(context, "speech", "speak", text=request.text)
        return {"audio": block["data"], "mime": block["mimeType"]}

    async def _call_op(self, context: RequestContext, feature: str, op: str, **arguments: str) -> Any:
        """Call `op`, and return the first content block of its result."""
        tool = self._find_tool(feature)
        response = await self._calls.call_op(
            CallRequest(tool=tool, op=op, arguments=jsonrpc.encode(arguments).decode(), confirmed=True), context
        )
        if response["ok"]:
            return jsonrpc.decode(response["json"])["content"][0]
        self._find_tool(feature)  # if the tool has failed in the meantime, raise that error instead
        if response["text"].startswith("{"):
            raise LeverError(jsonrpc.decode(response["text"]).get("error", response["text"]))
        raise LeverError(f"{tool} failed to run {op}", f"See `lever logs {tool}`.")

    def _find_tool(self, feature: str) -> str:
        """Return the first tool that runs the program for `feature` and is running or starting for the first time."""
        program, errors = VOICE_PROGRAMS[feature], []
        for name, runner_pool in self._supervisor.runner_pools.items():
            if runner_pool.tool.transport != "captool" or all(
                Path(argument).name != program for argument in runner_pool.tool.command
            ):
                continue
            runner = runner_pool.get_least_healthy_runner()
            if runner is None or runner.state is RunnerState.STOPPED:
                errors.append(
                    AdminError("unavailable", f"the tool {name} is not connected", f"Run `lever connect {name}`.")
                )
            elif runner.error and runner.state is not RunnerState.RECONNECTING:
                errors.append(AdminError("unavailable", f"the tool {name} is not ready: {runner.error}"))
            else:
                return name
        hint = f"Add `command: [{program}]` under broker.tools, then run `lever voice fetch` and `lever reload`."
        raise errors[0] if errors else AdminError("unavailable", f"no tool runs {program}", hint)
