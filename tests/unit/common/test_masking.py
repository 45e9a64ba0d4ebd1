import base64
import html
import json
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lever.common.limits.processes import MASK_MARGIN_BYTES
from lever.common.limits.secrets import MAX_CREDENTIAL_BYTES
from lever.common.masking.masker import SecretMasker
from lever.protocol.llm.stream_masking import StreamingKeyMasker

KEY = 'sk-4f9/Zq+"é😀\\x7Lm2Rt8Vw1Yb6Nc'


def make_masker(*values):
    mask = SecretMasker()
    mask.add(*values)
    return mask


def escape_all_characters(text):
    units = text.encode("utf-16-be").hex().upper()
    return '"' + "".join(f"\\u{units[offset : offset + 4]}" for offset in range(0, len(units), 4)) + '"'


ENCODERS = [
    json.dumps,
    lambda text: json.dumps(text, ensure_ascii=False),
    lambda text: json.dumps(text).replace("/", "\\/").replace("+", "\\u002B"),
    escape_all_characters,
]


@pytest.mark.slow
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    secret=st.sampled_from([KEY, "ключключ", "a&b<c>d'e", "0123456789abcdef0123"]),
    before=st.text('"\\/nu0 é\n', max_size=12),
    after=st.text('"\\/nu0 é\n', max_size=12),
    encoders=st.lists(st.sampled_from(ENCODERS), min_size=1, max_size=3),
    others=st.sampled_from([0, 20]),
)
def test_a_value_is_masked_under_any_escaping(secret, before, after, encoders, others):
    mask = make_masker(secret, *(f"another-long-value-{number}" for number in range(others)))
    text = before + secret + after
    for encode in encoders:
        text = encode(text)

    masked = mask.mask_json(text.encode())

    for _ in encoders:
        masked = json.loads(masked)
    assert masked == before + "****" + after


@pytest.mark.parametrize("offset", range(9))
def test_one_of_many_values_is_found_wherever_it_lies(offset):
    mask = make_masker(*(f"fifteen-long-{number}" for number in range(10, 99)))
    assert mask.mask_text(b"." * offset + b"fifteen-long-42") == b"." * offset + b"****"


def test_only_the_inside_of_strings_changes():
    message = rb'{ "id":12345678, "n":1.234567800e0,"s":"\u00e9\/ 12345678\n", "12345678" :[12345678]}'
    masked = rb'{ "id":12345678, "n":1.234567800e0,"s":"\u00e9\/ ****\n", "****" :[12345678]}'
    assert make_masker("12345678").mask_json(message) == masked


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("nabcdef", rb'["\nabcdef"]'),
        ("00e9abc", rb'["\u00e9abc"]'),
        ('abc","def', b'["abc","def"]'),
        ("sk-live-0123456789", b'["sk-live-0123456780 \\u0041"]'),
        *(
            (word, b'{"jsonrpc":"2.0","id":1,"result":{"content":[]}}')
            for word in ("", "id", "2.0", "result", "sonrpc")
        ),
    ],
)
def test_a_message_without_the_value_is_returned_as_it_is(value, message):
    assert make_masker(value).mask_json(message) is message


@pytest.mark.parametrize("scheme", ["Bearer", "basic", "token"])
def test_the_bare_value_after_a_scheme_is_masked(scheme):
    assert make_masker(f"{scheme} abc123xyz").mask_text(f"{scheme} abc123xyz, abc123xyz".encode()) == b"****, ****"


def test_overlapping_values_leave_nothing_of_each_other():
    assert make_masker("abcdefgh", "efghijkl", "bcdefg").mask_text(b"<abcdefghijkl>") == b"<****>"


@pytest.mark.parametrize("show", [str, repr, json.dumps, escape_all_characters, lambda text: repr(text.encode())])
def test_a_log_line_is_masked_as_programs_print_it(show):
    assert make_masker(KEY).mask_text(b"\xff " + show(KEY).encode()).strip(b"\xff b'\"") == b"****"


def test_each_long_line_of_a_value_is_masked():
    lines = [b"-----BEGIN PRIVATE KEY-----", b"MC4CAQAwBQYDK2VwBCIEIL", b"short=", b"-----END PRIVATE KEY-----"]
    mask = make_masker(b"\n".join(lines).decode())
    assert [mask.mask_text(line) for line in lines] == [lines[0], b"****", *lines[2:]]
    assert mask.mask_json(json.dumps(b"\n".join(lines).decode()).encode()) == b'"****"'


@pytest.mark.parametrize("tail", [b'\\"' * 50_000, b"\\" * 100_001, b"\\u005c" + b"u005c" * 20_000, b"\\u12"], ids=len)
def test_a_broken_message_is_still_masked(tail):
    assert make_masker("hunter22").mask_json(b'{"a":"hunter22' + tail) == b'{"a":"****' + tail


def test_truncated_log_line_cannot_expose_a_credential():
    assert MAX_CREDENTIAL_BYTES <= MASK_MARGIN_BYTES


PASSWORD = "wJalr/XUtn+FEMI=K7 &MD<ENG>'???~~~%41z"


def encode_base64(text, encode=base64.b64encode):
    return encode(text.encode()).decode()


WHOLE_ENCODINGS = {
    "percent": lambda text: quote(text, safe=""),
    "percent except slash": quote,
    "percent lower case": lambda text: quote(text, safe="").replace("%2F", "%2f").replace("%3D", "%3d"),
    "percent every byte": lambda text: "".join(f"%{byte:02x}" for byte in text.encode()),
    "percent every third byte": lambda text: "".join(
        f"%{ord(char):02X}" if index % 3 == 0 or char == "%" else char for index, char in enumerate(text)
    ),
    "percent twice": lambda text: quote(quote(text)),
    "plus": quote_plus,
    "html": html.escape,
    "html decimal": lambda text: "".join(f"&#{ord(char)};" for char in text),
    "html hex": lambda text: "".join(f"&#x{ord(char):X};" for char in text),
    "html in Go's JSON": lambda text: html.escape(text).replace("&", "\\u0026"),
    "hex": lambda text: text.encode().hex(),
    "hex upper case": lambda text: text.encode().hex().upper(),
    "base64": encode_base64,
    "base64url unpadded": lambda text: encode_base64(text, base64.urlsafe_b64encode).rstrip("="),
    "base64 in a URL": lambda text: quote(encode_base64(text), safe=""),
}


@pytest.mark.parametrize("encode", WHOLE_ENCODINGS.values(), ids=WHOLE_ENCODINGS)
def test_an_encoded_value_is_masked(encode):
    text, mask = f"<{encode(PASSWORD)}>", make_masker(PASSWORD)
    assert mask.mask_text(text.encode()) == b"<****>"
    assert mask.mask_json(json.dumps(text).encode()) == b'"<****>"'


@pytest.mark.parametrize("encode", WHOLE_ENCODINGS.values(), ids=WHOLE_ENCODINGS)
def test_an_encoded_key_is_masked_in_a_stream_of_single_bytes(encode):
    stream = StreamingKeyMasker(PASSWORD)
    output = b"".join(stream.feed(bytes([byte])) for byte in f'"{encode(PASSWORD)}"\n'.encode())
    assert b"****" in output and len(output) < 16


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    secret=st.sampled_from([PASSWORD, "0123456789abcdef0123"]),
    before=st.text("api:?", max_size=70),
    after=st.text("ab~", max_size=3),
    encode=st.sampled_from([base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes]),
)
def test_a_value_is_masked_at_any_offset_in_base64(secret, before, after, encode):
    encoded = encode_base64(before + secret + after, encode)
    masked = json.loads(make_masker(secret).mask_json(json.dumps(f"Basic {encoded}").encode()))
    assert masked.count("****") == 1
    assert len(masked) - len("Basic ****") <= len(encoded) - len(secret) * 4 // 3 + 1


@pytest.mark.parametrize(
    ("value", "is_shared"),
    [
        *((value, False) for value in ("postgres", "admin123", "Password1!", "12345678", "s3cr3t", "elasticsearch")),
        *((value, True) for value in ("x7#Kp2!q", "qwhdkzpalemcnrut", "correct-horse-battery", KEY)),
    ],
)
def test_only_a_strong_value_is_masked_in_another_tools_output(value, is_shared):
    mask = SecretMasker()
    other = mask.restrict_to("other")
    mask.restrict_to("database").add(value)
    assert mask.restrict_to("database").mask_text(value.encode()) == b"****"
    assert other.mask_text(value.encode()) == (b"****" if is_shared else value.encode())


def build_listing(name, text):
    schema = {"properties": {name: {"description": text, "default": text, "enum": [name]}}, "required": [name]}
    return {
        "result": {
            "tools": [{"name": f"{name}_query", "description": text, "inputSchema": schema, "outputSchema": schema}],
            "prompts": [{"arguments": [{"name": name, "description": text}], "name": name}],
            "resources": [{"name": name, "uri": f"db://{name}/a"}, {"uri": f"db://app:{text}@db/?password={text}"}],
            "structuredContent": {name: [{"name": text}]},
        }
    }


@pytest.mark.parametrize("password", ["postgres", "analytics_warehouse"])
def test_names_that_contain_a_password_are_not_masked(password):
    masked = make_masker(password).mask_json(json.dumps(build_listing(password, password)).encode())
    assert json.loads(masked) == build_listing(password, "****")


def test_a_random_key_is_masked_in_names_too():
    key = "q7w3e9r1t5y8u2i6o4p0"
    masked = make_masker(key).mask_json(json.dumps(build_listing(key, key)).encode())
    assert json.loads(masked) == build_listing("****", "****")
