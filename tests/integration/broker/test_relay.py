"""What the broker does not check crosses it unchanged, and what it does not relay is not offered."""

import json
import sys

import pytest

from tests.integration.broker import reflecting_tool
from tests.support.checks import make_grant
from tests.support.client import ERAS, HANDSHAKE, build_mcp_request


@pytest.fixture(scope="module")
def manager(make_shared_instance):
    tool = {
        "name": "mirror",
        "command": [sys.executable, reflecting_tool.__file__],
        "transport": "captool",
        "gate": "coarse",
    }
    return make_shared_instance(tools=[tool], manager={"obtain": [make_grant("show", "mirror")]}).up().enrol("manager")


def parse_json_exactly(text):
    """Parse JSON, preserving key order and the literal form of numbers."""
    return json.dumps(json.loads(text, parse_float=str))


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("token_as_argument", [False, True])
def test_unknown_fields_exact_numbers_and_order_cross_in_both_directions(manager, era, token_as_argument):
    token = manager.obtain_token("mirror", "show")
    arguments = {"z": "ODD", **({"_capability": token} if token_as_argument else {}), "a": "ODD"}
    params = {"name": "show", "x-vendor": "ODD", "arguments": arguments, "_meta": {"example.com/odd": "ODD"}}
    body, headers = build_mcp_request("tools/call", params, era=era)
    headers |= {"Lever-Capability": None if token_as_argument else token}
    reply = manager.post(
        "/mcp/mirror/", json.dumps(body).replace('"ODD"', reflecting_tool.UNUSUAL_JSON).encode(), headers
    )
    odd, actual = parse_json_exactly(reflecting_tool.UNUSUAL_JSON), parse_json_exactly(reply.text)
    assert f'"x-vendor": {odd}, "arguments": {{"z": {odd}, "a": {odd}}}' in actual
    assert f'"example.com/odd": {odd}' in actual
    assert f'"x-vendor": {odd}, "content"' in parse_json_exactly(reply.body)
    assert f'"structuredContent": {odd}' in parse_json_exactly(reply.body)


def test_line_breaks_in_a_request_do_not_split_it_on_the_link(manager):
    body, headers = build_mcp_request("tools/call", {"name": "show", "arguments": {"rows": [{"text": "a\nb"}]}})
    pretty = json.dumps(body, indent=2).replace("\n", "\r\n").encode()
    reply = manager.post("/mcp/mirror/", pretty, headers | {"Lever-Capability": manager.obtain_token("mirror", "show")})
    assert json.loads(reply.text)["params"]["arguments"] == body["params"]["arguments"]


@pytest.mark.parametrize("era", ERAS)
def test_a_filtered_list_keeps_its_definitions_and_loses_the_tools_leave_to_cache(manager, era):
    reply = manager.rpc("mirror", "tools/list", era=era)
    assert f'"tools": [{parse_json_exactly(reflecting_tool.OP)}]' in parse_json_exactly(reply.body)
    hints = reply.result.get("cacheScope"), reply.result.get("ttlMs")
    assert hints == ((None, None) if era == HANDSHAKE else ("private", 0))


def test_only_what_is_relayed_is_advertised(manager):
    result = manager.rpc("mirror", "server/discover").result
    assert (list(result["capabilities"]), result["cacheScope"], result["ttlMs"]) == (["tools"], "private", 0)
