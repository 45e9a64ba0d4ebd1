"""A tool's configuration as shown to the owner. No credential is read, and one written in the config is masked."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from lever.auth.policy.argument_rules import dump_argument_rules
from lever.config.credential_detection import Finding, find_command_credentials, find_credentials, replace_findings
from lever.config.schema import SettingValue, ToolConfig

MASKED_SECRET = "****"
HIDDEN_PLACEHOLDER = "(hidden)"

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]{0,30}://[^\s'\"]+")
_HOST = re.compile(r"://(?:[^/?#]*@)?(\[[^]]*]|[^/?#:]+)")


def describe_settings(tool: ToolConfig, reveal: bool) -> dict[str, Any]:
    address = tool.host and f"{tool.host.host}:{tool.host.port}"
    return {
        "source": tool.source,
        "transport": tool.transport,
        "command": _redact_command(tool.command, reveal),
        "cwd": str(tool.cwd) if tool.command else None,
        "url": tool.url and _redact_text(tool.url, find_credentials(tool.url), reveal or bool(tool.command)),
        "host": tool.host and tool.host.name,
        "address": address if reveal else address and HIDDEN_PLACEHOLDER,
        "env": _mask_settings(tool.env, reveal),
        "headers": _mask_settings(tool.headers, reveal),
        "gate": "coarse" if tool.coarse else "fine",
        "operations": None if tool.operations is None else list(tool.operations),
        "allowed_values": dump_argument_rules(tool.allowed_values),
        "relay": sorted(tool.relay),
        "protocol": tool.protocol,
        "timeout": tool.timeout,
        "shared": tool.shared,
        "autostart": tool.autostart,
        "pin": tool.requires_definition_approval,
        "sandbox": tool.sandbox is not None,
    }


def hide_endpoint(tool: ToolConfig, error: str) -> str:
    """Hide URLs and host names in `error`, which may name an unreachable server."""
    error = _URL.sub(HIDDEN_PLACEHOLDER, error)
    for host in (*_HOST.findall(tool.url or ""), *([tool.host.host] if tool.host else [])):
        error = re.sub(re.escape(host.strip("[]")) + r"(]?:\d+)?", HIDDEN_PLACEHOLDER, error, flags=re.IGNORECASE)
    return error


def _mask_settings(settings: Mapping[str, SettingValue], reveal: bool) -> dict[str, str]:
    return {
        name: _redact_text(value, find_credentials(value, name), reveal) if isinstance(value, str) else MASKED_SECRET
        for name, value in settings.items()
    }


def _redact_command(command: Sequence[str], reveal: bool) -> list[str]:
    findings = find_command_credentials(command)
    return [_redact_text(word, matches, reveal) for word, matches in zip(command, findings, strict=True)]


def _redact_text(text: str, findings: Sequence[Finding], reveal: bool) -> str:
    """Replace the credentials in `text`, and unless `reveal` is set, its URLs."""
    text = replace_findings(text, findings, [MASKED_SECRET] * len(findings))
    return text if reveal else _URL.sub(HIDDEN_PLACEHOLDER, text)
