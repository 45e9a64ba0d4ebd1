"""How the broker parses an LLM request's path and body, and the bytes of the response."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lever.common.errors import Reason, Refusal
from lever.common.limits.models import MAX_REQUEST_VALUES
from lever.protocol.llm import API_STYLES, routes
from lever.protocol.llm.request_body import check_features, parse_request_body
from lever.protocol.llm.stream_masking import StreamingKeyMasker

URL = "https://example.com/a.png"
KEY = "sk-live/0f3a9c71d2b84e65"
PATHS = {"anthropic": "/v1/messages", "openai": "/v1/responses", "gemini": "/v1beta/models/g:generateContent"}
fast_settings = settings(max_examples=60)


def get_refusal_reason(style, body, allow=()):
    read = parse_request_body(style, PATHS[style], body if isinstance(body, bytes) else json.dumps(body).encode())
    refusal = read if isinstance(read, Refusal) else check_features(read.features, allow)
    return None if refusal is None else refusal.reason


def make_messages_body(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


def make_parts_body(*parts):
    return {"contents": [{"parts": list(parts)}]}


def make_tools_body(*tools):
    return {"tools": list(tools)}


IMAGE_BY_URL = {"type": "image", "source": {"type": "url", "url": URL}}
INPUT_IMAGE = {"type": "input_image", "image_url": URL}
WEB_FETCH_TOOL = {"type": "web_fetch_20260318", "name": "web_fetch"}
NON_INFERENCE_FEATURES = [
    ("anthropic", make_tools_body({"type": "web_search_20250305", "name": "web_search"}), "web_search"),
    (
        "anthropic",
        make_tools_body({"type": "bash_code_execution_20990101", "name": "x", "input_schema": {}}),
        "provider_tools",
    ),
    (
        "anthropic",
        make_messages_body(
            {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": WEB_FETCH_TOOL}}
        ),
        "web_fetch",
    ),
    ("anthropic", {"mcp_servers": [{"type": "url", "url": URL}], **make_tools_body({"type": "mcp_toolset"})}, "mcp"),
    ("anthropic", {"container": "c"}, "code_execution"),
    ("anthropic", make_messages_body(IMAGE_BY_URL), "remote_urls"),
    (
        "anthropic",
        make_messages_body({"type": "tool_result", "content": [{"source": {"content": [IMAGE_BY_URL]}}]}),
        "remote_urls",
    ),
    (
        "anthropic",
        make_messages_body({"type": "document", "source": {"type": "file", "file_id": "f"}}),
        "stored_objects",
    ),
    ("openai", make_tools_body({"type": "web_search_preview_2025_03_11"}), "web_search"),
    ("openai", make_tools_body({"type": "mcp", "server_url": URL}), "mcp"),
    ("openai", make_tools_body({"type": "shell", "environment": {"type": "container_auto"}}), "shell"),
    ("openai", make_tools_body({"type": "tool_search"}), "tool_search"),
    ("openai", make_tools_body({"googleSearch": {}}), "provider_tools"),
    ("openai", make_tools_body({"type": "namespace", **make_tools_body({"type": "file_search"})}), "file_search"),
    (
        "openai",
        {"input": [{"type": "additional_tools", **make_tools_body({"type": "code_interpreter"})}]},
        "code_interpreter",
    ),
    ("openai", {"web_search_options": {}}, "web_search"),
    ("openai", {"model": "gpt-4o-search-preview"}, "web_search"),
    ("openai", {"model": "o3-deep-research"}, "provider_tools"),
    ("openai", make_messages_body({"type": "image_url", "image_url": {"url": URL}}), "remote_urls"),
    ("openai", make_messages_body({"type": "file", "file": {"file_data": URL}}), "remote_urls"),
    ("openai", {"input": [{"type": "function_call_output", "output": [INPUT_IMAGE]}]}, "remote_urls"),
    ("openai", {"input": [{"content": [{"type": "input_file", "file_url": f" {URL}"}]}]}, "remote_urls"),
    ("openai", {"prompt": {"id": "p"}}, "stored_objects"),
    ("gemini", make_tools_body({"functionDeclarations": [], "googleSearch": {}}), "google_search"),
    ("gemini", {"tools": {"url_context": {}}}, "urlContext"),
    ("gemini", {"generateContentRequest": make_tools_body({"codeExecution": {}})}, "code_execution"),
    ("gemini", make_parts_body({"file_data": {"file_uri": URL}}), "remote_urls"),
    (
        "gemini",
        make_parts_body({"functionResponse": {"parts": [{"fileData": {"fileUri": "gs://b/o"}}]}}),
        "remote_urls",
    ),
    ("gemini", {"cachedContent": "cachedContents/c"}, "stored_objects"),
]
KEYS = ["type", "url", "URL", "tools", "source", "file_id", "model", "prompt", "variables", "fallbacks", "definition"]
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from([URL, "url", "web_search", "", "data:,"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                [
                    "type",
                    "url",
                    "URL",
                    "tools",
                    "source",
                    "file_id",
                    "fileUri",
                    "model",
                    "prompt",
                    "variables",
                    "fallbacks",
                    "definition",
                ]
            ),
            inner,
            max_size=3,
        )
    ),
    max_leaves=10,
)


@pytest.mark.parametrize(("style", "body", "word"), NON_INFERENCE_FEATURES)
def test_non_inference_feature_must_be_allowed_explicitly(style, body, word):
    others = {"remote_urls", "stored_objects", "image_generation"} - {word}
    assert get_refusal_reason(style, body, others) is Reason.ARGUMENT_NOT_ALLOWED
    assert get_refusal_reason(style, body, {word}) is None


def test_a_prompt_variable_is_searched_whatever_its_name():
    body = {"prompt": {"id": "p", "variables": {"schema": INPUT_IMAGE}}}
    assert get_refusal_reason("openai", body, {"stored_objects"}) is Reason.ARGUMENT_NOT_ALLOWED
    assert get_refusal_reason("openai", body, {"stored_objects", "remote_urls"}) is None


@pytest.mark.parametrize(
    ("style", "body"),
    [
        ("anthropic", make_tools_body({"type": "bash_20250124"}, {"type": "text_editor_20250728"}, {"type": "custom"})),
        ("anthropic", make_messages_body({"type": "text", "text": URL, "citations": [{"url": URL}]})),
        ("anthropic", make_messages_body({"type": "document", "source": {"type": "text", "data": URL}})),
        (
            "anthropic",
            make_messages_body(
                {"type": "web_search_tool_result", "content": [{"type": "web_search_result", "url": URL}]}
            ),
        ),
        ("openai", make_tools_body({"type": "local_shell"}, {"type": "shell", "environment": {"type": "local"}})),
        (
            "openai",
            make_tools_body({"type": "tool_search", "execution": "client"}) | {"model": "gpt-rosalind-research"},
        ),
        ("openai", make_messages_body({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}})),
        ("gemini", make_parts_body({"inlineData": {"data": "AAAA"}}, {"text": URL})),
    ],
)
def test_plain_inference_passes(style, body):
    assert get_refusal_reason(style, body) is None


@fast_settings
@given(json_values)
def test_a_schema_or_a_call_may_hold_anything(own):
    use = make_messages_body({"type": "tool_use", "input": own})
    assert get_refusal_reason("anthropic", use | make_tools_body({"name": "t", "input_schema": own})) is None
    assert (
        get_refusal_reason(
            "openai", make_tools_body({"type": "function", "function": {"name": "t", "parameters": own}})
        )
        is None
    )
    call = make_parts_body({"functionCall": {"args": own}}, {"functionResponse": {"response": own}})
    assert (
        get_refusal_reason("gemini", call | make_tools_body({"functionDeclarations": [{"parametersJsonSchema": own}]}))
        is None
    )


@fast_settings
@given(st.sampled_from(API_STYLES), st.lists(st.sampled_from(["content", "parts", "output", "new", None]), max_size=30))
def test_a_url_is_found_at_any_depth(style, way):
    inner = {"Image_URL": URL}
    for key in way:
        inner = {key: inner} if key else [inner]
    assert get_refusal_reason(style, {"messages": inner}) is Reason.ARGUMENT_NOT_ALLOWED


@fast_settings
@given(st.sampled_from(NON_INFERENCE_FEATURES), json_values)
def test_nothing_added_to_a_request_gets_it_through(case, more):
    style, body, _ = case
    assert get_refusal_reason(style, (more if isinstance(more, dict) else {"more": more}) | body) is not None


@fast_settings
@given(st.sampled_from(API_STYLES), json_values | st.binary(max_size=20))
def test_any_body_gets_a_decision(style, body):
    assert get_refusal_reason(style, body) in (None, Reason.BAD_REQUEST, Reason.ARGUMENT_NOT_ALLOWED)


@pytest.mark.parametrize(
    "body",
    [
        b'{"tools":[],"tools":[]}',
        b'{"tools":[],"Tools":[]}',
        b'{"a":[{"type":"text","TYPE":"image"}]}',
        b'{"generationConfig":{},"generation_config":{}}',
        b'{"tools":["web_search"]}',
        b'{"model":"models/other"}',
        b'{"a":NaN}',
        b'{"a":"\xff"}',
        b"[]",
        b"{}{}",
        b'{"a":' * 500 + b"1" + b"}" * 500,
    ],
)
def test_a_body_with_no_single_reading_is_refused(body):
    assert get_refusal_reason("gemini", body, {"provider_tools", "remote_urls"}) is Reason.BAD_REQUEST


def test_too_many_values_are_refused():
    assert get_refusal_reason("openai", {"input": [0] * MAX_REQUEST_VALUES}) is Reason.TOO_LARGE


def test_rules_see_every_model_that_may_respond():
    assert parse_request_body("gemini", PATHS["gemini"], b"{}").arguments == {"model": "g"}
    body = b'{"model":"a","fallbacks":[{"model":"b"}]}'
    assert parse_request_body("anthropic", PATHS["anthropic"], body).arguments["model"] == ["a", "b"]
    body = b'{"model":"a","fallbacks":"default"}'
    assert parse_request_body("anthropic", PATHS["anthropic"], body).arguments["model"] == ["a", "default"]


@fast_settings
@given(
    st.sampled_from(API_STYLES), st.integers(0, 40), st.sampled_from(["/", "/../", "%2e", "\\", ";", "#", "\n", " "])
)
def test_a_path_is_matched_exactly(style, position, trick):
    path = PATHS[style]
    assert routes.is_inference_request(style, "POST", path)
    assert not routes.is_inference_request(style, "POST", path[:position] + trick + path[position:])


@pytest.mark.parametrize(
    ("style", "base", "expected"),
    [
        ("anthropic", "/proxy/v1", "/proxy/v1/messages?beta=true"),
        ("openai", "", "/v1/responses?beta=true"),
        ("openai", "/v1beta/openai", "/v1beta/openai/responses?beta=true"),
        ("gemini", "/v1beta", PATHS["gemini"] + "?alt=sse"),
    ],
)
def test_a_base_url_may_end_in_its_version(style, base, expected):
    assert (
        routes.build_request_target(style, f"https://example.com{base}", PATHS[style], "key=k&alt=sse&beta=true")
        == expected
    )


@fast_settings
@given(
    st.sampled_from([KEY, KEY.replace("/", "\\/"), "".join(f"\\u{ord(c):04x}" for c in KEY)]),
    st.sampled_from(["", "a" * 500]),
    st.integers(1, 60),
)
def test_key_is_masked_at_any_chunk_boundary(spelt, padding, size):
    event, mask = f'data: {{"text": "{padding}{spelt}{padding}"}}\n\n'.encode(), StreamingKeyMasker(KEY)
    passed = b"".join(mask.feed(event[offset : offset + size]) for offset in range(0, len(event), size))
    assert passed == event.replace(spelt.encode(), b"****")
    assert mask.flush() == b""
