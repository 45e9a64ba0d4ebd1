"""Admin methods for dictation and text-to-speech."""

from typing import TypedDict

from lever.protocol.admin.method import AdminMethod, EmptyRequest, Request


class SpeechStatusResponse(TypedDict):
    dictation: bool
    speech: bool
    why: dict[str, str]  # the reason for each unavailable feature


class AudioRequest(Request):
    audio: str  # a file in base64


class TranscriptionResponse(TypedDict):
    text: str


class TextRequest(Request):
    text: str


class SentencesResponse(TypedDict):
    sentences: list[str]


class AudioResponse(TypedDict):
    audio: str  # a file in base64
    mime: str


GET_SPEECH_STATUS = AdminMethod[EmptyRequest, SpeechStatusResponse]("voice", EmptyRequest, role="owner")
TRANSCRIBE_AUDIO = AdminMethod[AudioRequest, TranscriptionResponse](
    "dictate", AudioRequest, role="owner", cancellable=True, error_codes=("unavailable",)
)
SPLIT_SENTENCES = AdminMethod[TextRequest, SentencesResponse](
    "sentences", TextRequest, role="owner", error_codes=("unavailable",)
)
SYNTHESIZE_SPEECH = AdminMethod[TextRequest, AudioResponse](
    "speak", TextRequest, role="owner", cancellable=True, error_codes=("unavailable",)
)
