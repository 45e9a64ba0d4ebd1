"""The request that a row sends, to lever or to a peer."""

import contextlib
import dataclasses
import http.client
import json
from collections.abc import Mapping

from bench.load import FIRST_ID, Target
from bench.rows import Row
from lever.common.errors import LeverError
from tests.support.client import JSON_HEADERS, STATELESS, Agent, Client, build_mcp_request
from tests.support.instance import Gateway


def build_lever_target(row: Row, agent: Agent, gateway: Gateway) -> Target:
    if row.gateway:
        return build_call_target(row.text_bytes, gateway, row.tool, row.era, {})
    return build_call_target(
        row.text_bytes, agent, row.tool, row.era, {"Lever-Capability": agent.obtain_token(row.tool, "echo")}
    )


def build_peer_target(row: Row, url: str, era: str) -> Target:
    with contextlib.closing(Client(url)) as client:
        try:
            return build_call_target(row.text_bytes, client, None, era, {})
        except (AssertionError, OSError, http.client.HTTPException) as error:
            raise LeverError(f"the handshake failed: {error}") from None


def build_call_target(
    size: int,
    client: Client,
    tool: str | None,
    era: str,
    extra_headers: Mapping[str, str],
    op: str = "echo",
    **extra_arguments: str,
) -> Target:
    params = {"name": op, "arguments": {"text": "hello".ljust(size, "x"), **extra_arguments}}
    return build_request_target(client, tool, "tools/call", params, era, extra_headers, b"hellox")


def build_request_target(
    client: Client,
    tool: str | None,
    method: str,
    params: object,
    era: str,
    extra_headers: Mapping[str, str],
    expected_bytes: bytes,
) -> Target:
    in_session = era != STATELESS
    message, headers = build_mcp_request(method, params, era=era, id=FIRST_ID if in_session else 1)
    if in_session:
        headers |= client.open_session(tool, era)
    target = build_post_target(
        client, f"/mcp/{tool}/" if tool else "/mcp", message, {**headers, **extra_headers}, expected_bytes
    )
    return dataclasses.replace(target, has_unique_ids=in_session)


def build_post_target(
    client: Client, path: str, message: object, headers: Mapping[str, str], expected_bytes: bytes
) -> Target:
    body = json.dumps(message, separators=(",", ":")).encode()
    return Target(client.url + path, client.tls, {**JSON_HEADERS, **headers}, body, expected_bytes)
