"""Tokenize messages and definitions. Any text is accepted, and only a bounded part of it is read."""

import re
import unicodedata

from lever.common.limits.router import MAX_MESSAGE_CHARS, MAX_MESSAGE_CLAUSES

_STOP_WORDS = """
a about above after again all also am an and any are as at be because been before being below between both but by can
could d did do does doing don during each few for from further had has have having he hello help her here hers hi him
his how i if in into is it its just let like ll m may me might more most much must my need no nor not of off ok okay on
once only or other our out over own please provide re really s same she should so some such t tell than thank thanks
that the their them then there these they this those through to too under until up us ve very want was we were what
when where which while who whom why will with would yes you your
"""
_STOP_WORD_SET = frozenset(_STOP_WORDS.split())
_UNSPACED_SCRIPTS = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # Thai, Lao, kana, Han, Hangul
_WORD = re.compile(rf"([{_UNSPACED_SCRIPTS}]+)|((?:[^\W_{_UNSPACED_SCRIPTS}]|[\u0900-\u0963\u0970-\u0dff])+)")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_URL = re.compile(r"(?:https?://(?:www\.)?|\bwww\.)([\w.-]+)[!-~]*(?<![.,;)])")
_PATH = re.compile(r"(?<![\w/])(?:~|\.{1,2}|[A-Za-z]:)?[/\\][\w.-]+(?:[/\\][\w.-]*)*(?<!\.)")
_CLAUSE_BOUNDARY = re.compile(
    r"[.?!;]\s|[\n。？！；]|\s(?:and then|then|and also|and finally)\s|,\sand\s"
    r"|\sand\s(?=\w+\s+(?:it|them|the|a|an|me|to|this|my)\b)"
)
_FORMAT_BY_SUFFIX = {
    "csv": "CSV",
    "doc": "Word document",
    "docx": "Word document",
    "jpeg": "image",
    "jpg": "image",
    "md": "text",
    "png": "image",
    "ppt": "PowerPoint presentation",
    "pptx": "PowerPoint presentation",
    "txt": "text",
    "xls": "Excel sheet",
    "xlsx": "Excel sheet",
}
# Users and tool authors use different words for the most common actions.
_SYNONYMS = {
    "save": ("write",),
    "saved": ("write",),
    "find": ("search",),
    "remove": ("delete",),
    "folder": ("directory",),
    "picture": ("image",),
    "photo": ("image",),
    "generate": ("create",),
    "make": ("create",),
    "today": ("current", "time"),
    "tomorrow": ("current", "time"),
    "yesterday": ("current", "time"),
}


def split_identifier(name: str) -> str:
    """Separate the words of `name` with spaces: `getHTTPStatus` and `get_http-status` each have three."""
    return re.sub(r"[_.\-/]+", " ", _CAMEL_CASE_BOUNDARY.sub(" ", name))


def tokenize(text: str) -> list[str]:
    """Return the lower-case words of `text`, without stop words. Scripts without spaces yield character bigrams."""
    tokens: list[str] = []
    for run, word in _WORD.findall(unicodedata.normalize("NFKC", text)):
        if run:
            tokens += (run[index : index + 2] for index in range(max(1, len(run) - 1)))
            continue
        tokens.append(word.lower())
        if not word.islower() and len(parts := _CAMEL_CASE_BOUNDARY.split(word)) > 1:
            tokens += (part.lower() for part in parts)
    return [word for word in tokens if word not in _STOP_WORD_SET]


def expand_query_terms(text: str) -> list[str]:
    """Return the distinct words of `text` and their synonyms."""
    return list(dict.fromkeys(term for word in tokenize(text) for term in (word, *_SYNONYMS.get(word, ()))))


def normalize_message(message: str) -> str:
    """Truncate `message`, and replace each URL and path with a description of its kind."""
    if len(message) > MAX_MESSAGE_CHARS:
        message = f"{message[: MAX_MESSAGE_CHARS // 2]}\n{message[-MAX_MESSAGE_CHARS // 2 :]}"
    message = message.encode(errors="replace").decode()  # JSON can carry a lone surrogate
    return _PATH.sub(_describe_path, _URL.sub(r"\1 web page URL", message)).strip()


def _describe_path(path: re.Match[str]) -> str:
    _, dot, suffix = re.split(r"[/\\]", path[0])[-1].rpartition(".")
    return f"{_FORMAT_BY_SUFFIX.get(suffix.lower(), suffix)} file" if dot else f"{path[0]} directory"


def split_clauses(text: str) -> list[str]:
    """Return the clauses of `text`, or nothing if it has only one. Of many, keep the first and last few."""
    clauses = [clause for clause in _CLAUSE_BOUNDARY.split(text) if len(tokenize(clause)) > 1]
    if len(clauses) > MAX_MESSAGE_CLAUSES:
        clauses = clauses[: MAX_MESSAGE_CLAUSES // 2] + clauses[-MAX_MESSAGE_CLAUSES // 2 :]
    return clauses if len(clauses) > 1 else []
