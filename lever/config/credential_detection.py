"""Locates credentials in arguments, variables, URLs and inline scripts. Every caller uses these rules.

A credential is recognised by its context (a name, a URL's password field, an authorization scheme) or by its format
(detect-secrets' provider rules and entropy measure). Nothing is verified over the network. A span covers only the
credential, so the programs and paths around it stay visible to the config check.
"""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from urllib.parse import unquote

from lever.common.limits.secrets import MAX_CREDENTIAL_BYTES, SHORTEST_DETECTED_CHARS
from lever.common.masking.patterns import AUTH_SCHEME
from lever.config.credential_names import is_credential_name

# NAME=, "name":, \"name\":, Name: and `--name `.
_LABEL = re.compile(
    r"""(?<![\w.%-])(?:(?P<flag>--?[A-Za-z][\w.-]*+)[ \t]++(?![-=:])"""
    r"""|(?P<name>[\w.%-]++)(?:\\*+["'])?[ \t]*+(?P<operator>=|:(?!//))[ \t]*+)"""
)
_QUOTE = re.compile(r"""\\*+["']""")
_UNQUOTED_VALUE = re.compile(r"""(?:\\[^\s"'\\]|[^\s"'\\;&|<>()`])++""")
_QUERY_VALUE = re.compile(r"""[^\s"'\\&#]++""")
_CONNECTION_STRING = re.compile(r"(?:[\w ]++=[^;=]*+;)++[\w ]++=|jdbc:\w++://[^;\s]*+;|\w++=[^;\s]++;\w++=")
_CONNECTION_VALUE = re.compile(r"\{[^}]*+\}|[^;]++")
_URL_PASSWORD = re.compile(r"""://[^\s/?#:"]*+:(?P<password>[^\s/?#"]+)@""")
# Database drivers accept an unescaped `/`, `?` or `#` in a password. A port and a path are not one.
_DATABASE_PASSWORD = re.compile(
    r"""(?<!http)(?<!https)(?<!ssh)(?<!git)://[^\s/?#:"@]*+:(?!\d++[/?])(?P<password>[^\s"@]++)@"""
)
_ATTACHED_PASSWORD = re.compile(r"-p(?=.*\d)(?=.*[A-Z!#%&*^])([^\s/=:]{6,})")  # mysql's -pPASSWORD
_DASHED_VALUE = re.compile(r"-[^\s=-](?=\S*[^a-z\s-])\S{5,}")  # not a flag such as -v or -read-only
_SWITCH_VALUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[^\s-]\S{7,}")  # shows that a flag such as --use-token takes one
_HEX_PATH_KEY = re.compile(r"/v\d+/([0-9a-f]{32})(?![\w.-])")  # a commit has 40 digits, and a SHA-256 digest 64
_OTHER_PASSWORD = re.compile(
    r"""(?<![^\s"'=])(?:[\w.-]++:(?=[^\s@]++@(?:tcp|unix)\()|jdbc:oracle:\w++:\w++/)(?P<dsn>[^\s@]++)@"""
    r"""|(?<!\S)(?:-u|--user)[ =]["']?(?!\d++:)[\w.@-]++:(?P<user>[^\s"']++)"""
)
_BEARER = re.compile(r"\bBearer +([\w.~+/-]{8,}+=*+)")
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?:[^-]|-(?!----))*+-----END [A-Z ]*PRIVATE KEY-----")
_SCRIPT_FLAG = re.compile(r"-[a-z]*[ceS]|--(split-string|eval|call|command|stdio)|/[cC]")
_BOOLEAN_FLAG = re.compile(r"--(no|skip|disable|enable|use|without)-")
_REFERENCE = re.compile(r"(?:Bearer )?(?:\$[A-Z_][A-Z0-9_]*|\$\{[^{}]+\})|\$|\*+")
_SETTING_VALUE = re.compile(r"true|false|yes|no|on|off|none|null|auto|oauth2?|basic|bearer|[01]", re.IGNORECASE)
_FILE_NAME = re.compile(r"[\w./-]+\.(json|ya?ml|toml|txt|env|pem|key|crt|p12|pfx|db|sqlite3?|py|[cm]?[jt]s|sh)")

_WORD = re.compile(r"""[^\s"'\\,;&|<>()\[\]{}`]++""")
_TOKEN = re.compile(r"[\w.~+/-]++(?:=++$)?", re.ASCII)
_URL_TOKEN = re.compile(r"[\w.~+-]++(?:=++(?=/|$))?", re.ASCII)
# Providers for which detect-secrets has no rule.
_PROVIDER_KEY = re.compile(r"[spr]k[-_][\w-]{16,}|(gh[opsur]_|github_pat_|glpat-|xox[a-z]-|hf_|ntn_|lin_api_|AIza).+")
_IDENTIFIER_NAME = re.compile(
    r"(?:^|[^a-z])(?:ids?|uuid|sha\d*|hash|digest|checksum|integrity|fingerprint|commit|rev|revision|ref|tag|version"
    r"|address|image|model|project|bucket|public.?key)$|(?-i:[a-z]Ids?)$",
    re.IGNORECASE,
)
_DIGEST = re.compile(
    r"(sha\d*|md5|blake\w*)-.*|(0x|(build|commit|git|rev|v[\d.]+)-)?[0-9a-f]+|[0-9a-f]{8}-[0-9a-f-]{27}", re.IGNORECASE
)
_ALPHANUMERIC_RUN = re.compile(r"[A-Za-z0-9]{12,}")
_LETTER_RUN = re.compile(r"[A-Z]?[a-z]{3,}|[A-Z]{4,}")
_CONSONANT_RUN = re.compile(r"[^aeiouy]{5}", re.IGNORECASE)
_MINIMUM_ENTROPY_BITS = 3.0  # per character; detect-secrets' default for hex
_MAXIMUM_WORD_RATIO = 0.6
_MAXIMUM_PATH_WORD_RATIO = 0.45  # for a token with a slash, which is more often a path than base64
_MINIMUM_DIGIT_RUNS = 4  # digits in this many places mark a token as random, whatever its letters spell


@dataclass(frozen=True, slots=True)
class Finding:
    """A credential at `text[start:end]`. `name` is its label in the text, or empty."""

    start: int
    end: int
    name: str = ""


def find_credentials(text: str, name: str = "", *, by_format: bool = True) -> list[Finding]:
    """Return the credentials in `text`, in order and disjoint.

    Args:
        name: The variable, header, flag or query parameter whose value `text` is.
        by_format: False applies only the context rules, and so does not import detect-secrets.
    """
    if _is_credential_value(name, text):
        scheme = AUTH_SCHEME.match(text)
        return [Finding(scheme.end() if scheme else 0, len(text), name)]
    return _scan_text(text, name, by_format, is_script=False)


def find_command_credentials(command: Sequence[str], *, by_format: bool = True) -> list[list[Finding]]:
    """Return the credentials in each word of `command`."""
    is_container = bool(command) and os.path.basename(command[0]) in ("docker", "podman")
    findings: list[list[Finding]] = [[] for _ in command[:1]]
    for previous, word in pairwise(command):
        is_flag = previous.startswith("-") and "=" not in previous and not _BOOLEAN_FLAG.match(previous)
        is_variable = is_container and previous == "-e"
        is_value = not word.startswith("-") or (is_credential_name(previous) and _DASHED_VALUE.fullmatch(word))
        flag = previous if is_flag and is_value and not is_variable else ""
        if previous.startswith("--use-") and is_credential_name(previous) and _SWITCH_VALUE.fullmatch(word):
            flag = previous.replace("use-", "", 1)
        findings.append(_scan_argument(word, flag, by_format))
    return findings


def replace_findings(text: str, findings: Sequence[Finding], replacements: Sequence[str]) -> str:
    """Return `text` with each of `findings` replaced by the corresponding item of `replacements`."""
    for finding, replacement in reversed(list(zip(findings, replacements, strict=True))):
        text = text[: finding.start] + replacement + text[finding.end :]
    return text


def merge_findings(findings: Sequence[Finding]) -> list[Finding]:
    """Return `findings` in order, with those that overlap joined."""
    merged: list[Finding] = []
    for finding in sorted(findings, key=lambda finding: finding.start):
        if merged and finding.start < merged[-1].end:
            last = merged.pop()
            finding = Finding(last.start, max(last.end, finding.end), last.name or finding.name)
        merged.append(finding)
    return merged


def _scan_argument(word: str, flag: str, by_format: bool) -> list[Finding]:
    """Return the credentials in one argument, which follows `flag` unless that is empty."""
    if _SCRIPT_FLAG.fullmatch(flag) and re.search(r"[\s;&|]", word):
        return _scan_text(word, "", by_format, is_script=True)
    if not flag and (attached := _ATTACHED_PASSWORD.fullmatch(word)) and _is_literal(attached[1], False):
        return [Finding(*attached.span(1), "password")]
    if flag in ("-u", "--user"):
        return _shift_findings(_scan_text(f"-u {word}", "", by_format, is_script=False), -len("-u "))
    label = _LABEL.match(word)
    if label and label["name"] and not _is_credential_value(flag, word) and not _CONNECTION_STRING.match(word):
        name, value = label["name"], word[label.end() :]
        if _SCRIPT_FLAG.fullmatch(name):
            return _shift_findings(_scan_text(value, "", by_format, is_script=True), label.end())
        # `TOKEN=key /bin/server` and `password=key dbname=app` go on after the value; a flag or a header does not.
        has_more_words = label["operator"] == "=" and not name.startswith("-") and re.search(r"\s\S*[/=]", value)
        if _is_credential_value(name, value) and not has_more_words:
            return _shift_findings(find_credentials(value, name), label.end())
    return find_credentials(word, flag, by_format=by_format)


def _shift_findings(findings: Sequence[Finding], offset: int) -> list[Finding]:
    return [Finding(finding.start + offset, finding.end + offset, finding.name) for finding in findings]


def _scan_text(text: str, name: str, by_format: bool, *, is_script: bool) -> list[Finding]:
    findings = list(_find_labelled_values(text, is_script))
    for pattern in (_URL_PASSWORD, _DATABASE_PASSWORD, _OTHER_PASSWORD, _BEARER):
        label = "token" if pattern is _BEARER else "password"
        findings += (Finding(*match.span(match.lastindex or 0), label) for match in pattern.finditer(text))
    findings += (Finding(*match.span(), "private-key") for match in _PRIVATE_KEY.finditer(text))
    if by_format:
        findings += _find_keys(text, name)
    return merge_findings(
        [finding for finding in findings if _is_literal(text[finding.start : finding.end], is_script)]
    )


def _is_literal(value: str, is_script: bool) -> bool:
    """Return False for a reference to a credential, and for a command substitution, which runs a program."""
    if "{env:" in value or "{query:" in value or _REFERENCE.fullmatch(value):
        return False
    return not (is_script and ("$(" in value or "`" in value or re.fullmatch(r"\$\w+", value)))


def _is_credential_value(name: str, value: str) -> bool:
    if not value.strip() or not is_credential_name(name) or _BOOLEAN_FLAG.match(name) or not _is_literal(value, False):
        return False
    is_count = value.isdigit() and name.lower().endswith("tokens")
    return not (is_count or _SETTING_VALUE.fullmatch(value) or _is_path(value))


def _is_path(value: str) -> bool:
    """A path stays in the config, where it is checked against the workspace and mounted in the sandbox."""
    if value.startswith("/"):  # so does one base64 key in 64
        return os.path.exists("/" + value.split("/")[1]) or _FILE_NAME.fullmatch(value) is not None
    return value.startswith(("./", "../", "~/", "$HOME/", "${HOME}/")) or _FILE_NAME.fullmatch(value) is not None


def _find_labelled_values(text: str, is_script: bool) -> Iterator[Finding]:
    is_connection_string = not is_script and _CONNECTION_STRING.match(text) is not None
    offset = 0
    while label := _LABEL.search(text, offset):
        offset, name = label.end(), unquote(label["flag"] or label["name"])
        preceding = text[label.start() - 1 : label.start()]
        if not is_credential_name(name) or (label["operator"] == ":" and preceding in ("/", "@", ":")):
            continue  # the second case is a URL's user or host, an image's tag or an ARN
        if quote := _QUOTE.match(text, offset):
            start, end = quote.end(), _find_closing_quote(text, quote)
        else:
            scheme = AUTH_SCHEME.match(text, offset)
            pattern = _QUERY_VALUE if preceding in ("?", "&") and not is_script else _UNQUOTED_VALUE
            value = (_CONNECTION_VALUE if is_connection_string else pattern).match(text, (scheme or label).end())
            if not value or (not is_connection_string and value[0].startswith(("{", "["))):
                continue
            start, end = value.span()
            if label["operator"] == ":" and not value[0].startswith(
                "${"
            ):  # a JSON number or literal, or a YAML flow scalar
                end = start + len(re.split(r"[,}\]]", value[0])[0])
        if scheme := AUTH_SCHEME.match(text, start, end):
            start = scheme.end()
        if _is_credential_value(name, text[start:end]):
            yield Finding(start, end, name)
            offset = end


def _find_closing_quote(text: str, opening: re.Match[str]) -> int:
    """Return the offset of the quote that closes `opening`, which has backslashes if its JSON is itself quoted."""
    depth = len(opening[0]) - 1
    for match in re.compile(rf"(?<!\\)\\*+{opening[0][-1]}").finditer(text, opening.end()):
        if opening[0] == "'" or (len(match[0]) - 1) % (2 * depth + 2) == depth:
            return match.end() - len(opening[0])
    return opening.end()


def _find_keys(text: str, name: str) -> Iterator[Finding]:
    """Yield the tokens of `text` that have the format of a key."""
    labels = {label.end(): label["flag"] or label["name"] for label in _LABEL.finditer(text)}
    for word in _WORD.finditer(text):
        if is_url := "://" in word[0]:
            yield from (Finding(*key.span(1), name) for key in _HEX_PATH_KEY.finditer(text, *word.span()))
        for token in (_URL_TOKEN if is_url else _TOKEN).finditer(text, *word.span()):
            if not SHORTEST_DETECTED_CHARS <= len(token[0]) <= MAX_CREDENTIAL_BYTES or _is_path(token[0]):
                continue
            start = token.start()
            label = next((labels[start - gap] for gap in range(3) if start - gap in labels), "" if start else name)
            is_url_user = is_url and text.endswith("://", 0, start) and text.startswith("@", token.end())
            is_anonymous = not _IDENTIFIER_NAME.search(label) and (is_url_user or not _DIGEST.fullmatch(token[0]))
            if _matches_provider_rule(token[0]) or (is_anonymous and _is_random(token[0])):
                yield Finding(*token.span(), label)


def _matches_provider_rule(token: str) -> bool:
    if _PROVIDER_KEY.fullmatch(token):
        return "/" not in token and not (token.islower() and _get_word_ratio(token) > 0.8)
    return any(rule.match(token) for rule in _load_provider_rules())


def _is_random(token: str) -> bool:
    """Return whether `token` is generated data, and not words, a host name, a version or a relative path."""
    from detect_secrets.plugins.high_entropy_strings import Base64HighEntropyString

    if "/" in token or "." in token:
        has_both_cases = not token.islower() and not token.isupper()
        if not has_both_cases or ("/" in token and ("." in token or _get_word_ratio(token) > _MAXIMUM_PATH_WORD_RATIO)):
            return False
    if not any(not run.isdigit() for run in _ALPHANUMERIC_RUN.findall(token)):
        return False
    entropy = Base64HighEntropyString().calculate_shannon_entropy(token)
    has_scattered_digits = len(re.findall("[A-Za-z][0-9]", token)) >= _MINIMUM_DIGIT_RUNS
    return entropy > _MINIMUM_ENTROPY_BITS and (has_scattered_digits or _get_word_ratio(token) < _MAXIMUM_WORD_RATIO)


def _get_word_ratio(token: str) -> float:
    """Return the fraction of the alphanumeric characters of `token` that are in pronounceable words."""
    word_chars = sum(
        len(run)
        for run in _LETTER_RUN.findall(token)
        if 4 * sum(map(run.lower().count, "aeiouy")) >= len(run) - 1 and not _CONSONANT_RUN.search(run)
    )
    return word_chars / max(1, sum(map(str.isalnum, token)))


@cache
def _load_provider_rules() -> list[re.Pattern[str]]:
    """Return the regular expressions of detect-secrets' detectors. Their `verify` methods are never called."""
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class
    from detect_secrets.plugins.base import RegexBasedDetector

    detectors: list[type] = list(get_mapping_from_secret_type_to_class().values())
    return [rule for detector in detectors if issubclass(detector, RegexBasedDetector) for rule in detector().denylist]
