"""Converts Markdown to paragraphs of plain text. The text may be hostile: every pattern here takes linear time."""

import re
import unicodedata
from collections.abc import Iterator

from markdown_it import MarkdownIt
from markdown_it.token import Token

from lever_tool_tts.limits import MAX_MARKUP_CHARS

_CODE_PLACEHOLDER = "Code block omitted."
_INLINE = MarkdownIt("commonmark").enable("strikethrough")
_BLOCKS = MarkdownIt("commonmark", {"html": False}).enable("table").disable("inline")
_CHUNK = re.compile(rf".{{1,{MAX_MARKUP_CHARS}}}(?:\s|\Z)|.{{1,{MAX_MARKUP_CHARS}}}", re.DOTALL)
_TAG = re.compile(r"<!--|</?(?:a|b|br|code|details|div|em|i|img|kbd|p|span|strong|sub|summary|sup|u)[\s/>]", re.I)
_URL = re.compile(r"\b(?:(?:https?|ftp)://(?:[^\s/@]*+@)?(?:www\.)?|www\.)([\w.-]*\w)?(?:\S*[^\s.,;:!?)\]\"'>])?", re.I)
_TASK = re.compile(r"^\[[ xX]\] ")
_ARROW = re.compile(r"[-=]>|[→⇒]")
_OPERATOR = re.compile(r"(?<=\w )(?:[<>]=?|\*)(?= [\w$-])")
_OPERATORS = {"<": "less than", ">": "greater than", "<=": "at most", ">=": "at least", "*": "times"}
_UNSPOKEN_CHARACTERS = re.compile(r"[\[\]{}<>*_`#|\\^~•]")
_SPACE_BEFORE_PUNCTUATION = re.compile(r" (?=[.,;:!?]+(?: |$))")
_WORD = re.compile(r"[^\W_]")


def extract_paragraphs(markdown: str) -> Iterator[str]:
    """Yield each heading, paragraph, list item and table row that contains words, ending in punctuation."""
    for block in _extract_blocks(markdown.removeprefix("\ufeff")):
        text = _normalize_text(block)
        if _WORD.search(text):
            yield text if text.rstrip("\"')”’")[-1] in ".!?:;,。" else f"{text}."


def _extract_blocks(markdown: str) -> Iterator[str]:
    references: dict[str, object] = {}
    row: list[str] | None = None
    number = ""
    for token in _BLOCKS.parse(markdown, references):
        match token.type:
            case "fence" | "code_block":
                yield _CODE_PLACEHOLDER
            case "list_item_open":
                number = f"{token.info}: " if token.info else ""
            case "list_item_close" if number:  # a number alone, as in the reply "42."
                yield number.removesuffix(": ")
                number = ""
            case "tr_open":
                row = []
            case "tr_close":
                yield ", ".join(filter(_WORD.search, row or ()))
                row = None
            case "inline" if row is not None:
                row.append(_extract_inline_text(token.content, references))
            case "inline":
                yield number + _extract_inline_text(_TASK.sub("", token.content), references)
                number = ""


def _extract_inline_text(source: str, references: dict[str, object]) -> str:
    """Parsed in pieces, since the parser's time grows faster than a paragraph's length on some text."""
    parsed = (_INLINE.parseInline(chunk, references)[0] for chunk in _CHUNK.findall(source))
    return "".join(map(_get_token_text, parsed))


def _get_token_text(token: Token) -> str:
    if token.children is not None:
        return "".join(map(_get_token_text, token.children))
    if token.type in ("softbreak", "hardbreak") or (token.type == "html_inline" and _TAG.match(token.content)):
        return " "
    return token.content


def _normalize_text(text: str) -> str:
    text = "".join(map(_filter_character, unicodedata.normalize("NFC", text).replace("…", "...")))
    text = _URL.sub(lambda url: url[1] or "a link", text)
    text = _OPERATOR.sub(lambda sign: _OPERATORS[sign[0]], _ARROW.sub(" to ", text))
    return _SPACE_BEFORE_PUNCTUATION.sub("", " ".join(_UNSPOKEN_CHARACTERS.sub(" ", text).split()))


def _filter_character(character: str) -> str:
    """Remove emoji, their modifiers and control characters, which cannot be spoken."""
    category = unicodedata.category(character)
    if category in ("Cf", "Me") or "\ufe00" <= character <= "\ufe0f":
        return ""
    return " " if category[0] == "C" or (category in ("So", "Sk") and character != "°") else character
