"""Classify a value by the name of its variable, header, flag or query parameter."""

import re

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_CREDENTIAL = re.compile(
    r".*(token|secret|password|passwd|passphrase|credential)s?"
    r"|(api|access|private|secret|app|license)?keys?|auth|authorization|bearer|cookie|creds|jwt|pass|pat|sig|signature"
)
# These also name a credential, but as a path they are commonly data, as PWD is.
_AMBIGUOUS_CREDENTIAL = re.compile(
    r".*pwd|pw|psk|(db|pg|smtp|ssh)pass"
    # any word that ends in "key", such as OPENAIKEY, except English words and keys that are not secret
    r"|(?!(don|hoc|joc|mon|tur|turn|whis|hot|cache|foreign|partition|primary|project|pub|public|row|sort|space)key$).*key"
)
_PUBLIC_KEY = re.compile(r"\b(cache|idempotency|issue|partition|project|public|sort|space) keys?$")
# TOKEN_URL and PASSWORD_FILE give a credential's location, which need not be masked.
_METADATA_SUFFIX = re.compile(
    r"file|path|dir|directory|url|uri|endpoint|host|port|domain|name|user|username|email|type|mode|method|header|prefix"
    r"|provider|scheme|scopes?|format|algorithm|region|limit|count|length|size|ttl|timeout|expiry|enabled|required"
)
_CODE = re.compile(
    r".*(config|plugin|script|module|package|extension|hook|command|preload|option)s?"
    r"|bin|binary|ca|certs?|classpath|cmd|conf|env|eval|exec|executable|flags|home|import|interpreter|jar|lib|library"
    r"|loader|opts?|program|python|rc|require|settings|shell|venv"
)
_CODE_VARIABLE = re.compile(
    r"[A-Z]*PATH|TMPDIR|EDITOR|PAGER|BROWSER|ZDOTDIR|GO(ROOT|FLAGS|BIN)|GCONV_PATH"
    r"|(PYTHON|PERL|RUBY|JAVA|LD_|DYLD_|NODE_|NPM_|YARN_|UV_|PIPX?_|GEM_|BUN|DENO_|CARGO_|LUA_|DOTNET_|CONDA_|XDG_).*",
    re.IGNORECASE,
)


def is_credential_name(name: str) -> bool:
    """Return whether `name` clearly denotes a credential, as API_KEY, X-Auth-Token and accessToken do."""
    tokens = _tokenize_name(name)
    if not any(map(_is_credential_word, tokens)):
        return False
    return not (_METADATA_SUFFIX.fullmatch(tokens[-1]) or _PUBLIC_KEY.search(" ".join(tokens)))


def mentions_credential(name: str) -> bool:
    """Return whether `name` refers to a credential or to its location, as API_KEY, TOKEN_FILE and KEYSTORE do."""
    return any(_is_credential_word(re.sub("(file|path|store|ring|tab)$", "", word)) for word in _tokenize_name(name))


def may_name_data(name: str) -> bool:
    """Return whether a path under `name` may be data, and not code, program settings or a credential."""
    if _CODE_VARIABLE.fullmatch(name):
        return False
    return not any(
        _CREDENTIAL.fullmatch(token.removesuffix("file")) or _CODE.fullmatch(token) for token in _tokenize_name(name)
    )


def _is_credential_word(word: str) -> bool:
    return bool(_CREDENTIAL.fullmatch(word) or _AMBIGUOUS_CREDENTIAL.fullmatch(word))


def _tokenize_name(name: str) -> list[str]:
    return [token.lower() for token in _WORD.findall(name)]
