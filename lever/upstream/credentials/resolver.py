"""Resolve a tool's settings to values. Every credential is added to the masker before it is returned."""

import base64
import contextlib
import os
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote_plus, urlencode

from lever.common.errors import LeverError
from lever.common.limits import KIB
from lever.common.limits.secrets import MAX_CREDENTIAL_BYTES
from lever.common.masking.masker import SecretMasker
from lever.config.credential_detection import Finding, find_command_credentials, find_credentials
from lever.config.schema import CredentialReference, SettingValue, ToolConfig
from lever.config.tools.credential_expansion import check_expansion
from lever.config.tools.env_and_headers import is_header_value
from lever.store.secrets import SecretStore

_COMPOUND_VALUE = re.compile(r"://| ")


@dataclass(frozen=True, slots=True)
class ResolvedCredentials:
    env: dict[str, str] = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    query: dict[str, str] = field(repr=False)

    def build_url(self, url: str) -> str:
        """Return `url` with each `query` entry at its `{query:NAME}` placeholder, or else in the query string."""
        parameters = {}
        for name, value in self.query.items():
            if (placeholder := f"{{query:{name}}}") in url:
                url = url.replace(placeholder, quote(value, safe="=+"))
            else:
                parameters[name] = value
        return url + ("&" if "?" in url else "?") + urlencode(parameters, quote_via=quote) if parameters else url


class CredentialResolver:
    def __init__(self, secret_store: SecretStore) -> None:
        self.secret_store = secret_store
        self.masker = SecretMasker()

    def read_setting(self, setting: SettingValue) -> str:
        """Return the current value of `setting`. Plain text is returned unchanged and is not masked."""
        return setting if isinstance(setting, str) else self._read_setting("", setting, self.masker)

    def resolve(self, tool: ToolConfig) -> ResolvedCredentials:
        """Read `env`, `headers` and `query`. Credentials that are typed in the config are masked too.

        Raises:
            LeverError: A credential is missing or unusable, or hides a path in the workspace.
        """
        mask = self.masker.restrict_to(tool.name)
        self._read_setting("", tool.url or "", mask)
        for word, findings in zip(tool.command, find_command_credentials(tool.command, by_format=False), strict=True):
            mask.add(*_extract_values(word, findings))
        env, headers, query = (
            {name: self._read_setting(name, setting, mask) for name, setting in settings.items()}
            for settings in (tool.env, tool.headers, tool.query)
        )
        headers = {name: value.strip() for name, value in headers.items()}
        for name, value in headers.items():
            if not is_header_value(value):
                message = f"the credential for the header `{name}` is not one line of printable ASCII"
                raise LeverError(message, "Save it again, with nothing else around it.")
        check_expansion(tool, env)
        return ResolvedCredentials(env, headers, query)

    def _read_setting(self, name: str, setting: SettingValue, mask: SecretMasker) -> str:
        """Return the value of `setting`, after adding it and the credentials inside it to `mask`."""
        if isinstance(setting, CredentialReference):
            value = _read_credential_file(setting.file) if setting.file else self.secret_store.get(setting.secret or "")
            if value is None:
                hint = f"Run `lever secret set {setting.secret}`."
                raise LeverError(f"the secret `{setting.secret}` is not set", hint)
            text = setting.prefix + value
            mask.add(text, *_decode_value(value))
            if _COMPOUND_VALUE.search(value):  # an error may quote only the key inside it, such as a URL's path
                mask.add(*_extract_values(text, find_credentials(text)))
        else:
            text = setting
            if findings := find_credentials(text, name, by_format=False):
                mask.add(*_extract_values(text, findings))
        mask.add(*_extract_values(text, find_credentials(text, by_format=False)), *_decode_basic_password(text))
        return text


def _extract_values(text: str, findings: Iterable[Finding]) -> Iterator[str]:
    for finding in findings:
        yield from _decode_value(text[finding.start : finding.end])


def _decode_value(value: str) -> Iterator[str]:
    """Yield `value`, and what a server receives if it is part of a query string or a shell script."""
    yield value
    if value.isprintable():
        yield from (unquote_plus(value), re.sub(r"\\(\W)", r"\1", value))


def _decode_basic_password(header: str) -> Iterator[str]:
    """Yield the password of a Basic authorization header, or the user name if the key is sent as that."""
    scheme, _, encoded = header.partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            user, _, password = base64.b64decode(encoded.strip(), validate=True).decode().partition(":")
            yield password or user


def decode_credential(data: bytes, description: str) -> str:
    """Decode and validate `data`, removing the BOM, CRs and surrounding line breaks that an editor or `echo` adds."""
    if len(data) > MAX_CREDENTIAL_BYTES:
        raise LeverError(
            f"{description} is larger than {MAX_CREDENTIAL_BYTES // KIB} KiB", "Give only the credential itself."
        )
    try:
        text = data.decode("utf-8-sig").replace("\r\n", "\n").strip("\r\n")
    except UnicodeDecodeError:
        raise LeverError(f"{description} is not UTF-8 text", "Save it as UTF-8.") from None
    if "\0" in text:
        raise LeverError(f"{description} holds a NUL character, as UTF-16 does", "Save it as UTF-8.")
    if not text.strip():
        raise LeverError(f"{description} is empty", "Put the credential there.")
    return text


def _read_credential_file(path: Path) -> str:
    description = f"the credential file {path}"
    try:
        # Opening a named pipe would block indefinitely.
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise LeverError(f"{description} is not a regular file", "Name a file that holds the credential.")
        with path.open("rb") as file:
            return decode_credential(file.read(MAX_CREDENTIAL_BYTES + 1), description)
    except OSError as error:
        raise LeverError(
            f"{description} cannot be read: {error.strerror}", "Check the path and its permissions."
        ) from None
