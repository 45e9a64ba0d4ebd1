"""Splits a text into the segments that are spoken one at a time."""

import re
from collections.abc import Iterator

from lever_tool_tts import limits
from lever_tool_tts.markdown_text import extract_paragraphs

_TITLES = frozenset({"dr", "mr", "mrs", "ms", "prof", "st", "mt", "vs", "cf", "e.g", "i.e", "approx"})
_BEFORE_NUMBERS = frozenset("no fig p pp vol ch sec jan feb mar apr jun jul aug sep sept oct nov dec".split())  # noqa: SIM905
_OPENERS, _CLOSERS = "\"'(“‘", "\"')”’"
_CLAUSE = re.compile(r"(?<=[,;:]) |(?<=\w)—|(?<= [—–-]) ")
_CONJUNCTION = re.compile(r" (?=(?:and|but|or|so|because|which|that|when|while|if) )")
_SPACE = re.compile(" ")


def split_sentences(markdown: str, *, quick_start: bool = False) -> list[str]:
    """With `quick_start`, a long first sentence is split early."""
    segments = [
        part
        for text in extract_paragraphs(markdown)
        for sentence in _split_paragraph(text)
        for part in _split_long_sentence(sentence)
    ]
    if quick_start and segments and len(segments[0]) > limits.FIRST_SEGMENT_TARGET_CHARS:
        segments[:1] = _split_first_sentence(segments[0])
    return segments


def _split_paragraph(paragraph: str) -> Iterator[str]:
    words, start = paragraph.split(" "), 0
    for end, word in enumerate(words, 1):
        if end == len(words) or _is_sentence_end(word, words[end]):
            yield " ".join(words[start:end])
            start = end


def _is_sentence_end(word: str, next_word: str) -> bool:
    stripped_word, first = word.rstrip(_CLOSERS).lstrip(_OPENERS), next_word.lstrip(_OPENERS)[:1]
    if not stripped_word.endswith((".", "!", "?", "。")) or first.islower():
        return False
    stem = stripped_word.removesuffix(".")
    initial = len(stem) == 1 and stem.isupper() and stem != "I"
    return not (initial or stem.lower() in _TITLES or (stem.lower() in _BEFORE_NUMBERS and first.isdigit()))


def _split_long_sentence(sentence: str) -> Iterator[str]:
    start = 0
    while len(sentence) - start > limits.MAX_SENTENCE_CHARS:
        max_offset = min(start + limits.MAX_SENTENCE_CHARS - 1, len(sentence) - limits.MIN_CLAUSE_CHARS)
        ends = (
            _find_split_offsets(pattern, sentence, start, max_offset) for pattern in (_CLAUSE, _CONJUNCTION, _SPACE)
        )
        end = next(filter(None, ends), [max_offset])[-1]
        yield _add_trailing_comma(sentence[start:end])
        start = end
    yield sentence[start:].strip()


def _split_first_sentence(sentence: str) -> list[str]:
    max_offset = min(limits.MAX_FIRST_SEGMENT_CHARS, len(sentence) - limits.MIN_CLAUSE_CHARS)
    ends = _find_split_offsets(_CLAUSE, sentence, 0, max_offset) or _find_split_offsets(
        _CONJUNCTION, sentence, limits.MIN_CLAUSE_CHARS, max_offset
    )
    if not ends and len(sentence) > limits.MAX_FIRST_SEGMENT_CHARS:
        ends = _find_split_offsets(_SPACE, sentence, 0, limits.FIRST_SEGMENT_TARGET_CHARS)[-1:]
    return [_add_trailing_comma(sentence[: ends[0]]), sentence[ends[0] :].strip()] if ends else [sentence]


def _add_trailing_comma(segment: str) -> str:
    """With a comma, the voice does not fall as at the end of a sentence."""
    segment = segment.strip(" —–-")
    return segment if segment.endswith((",", ";", ":")) else f"{segment},"


def _find_split_offsets(pattern: re.Pattern[str], sentence: str, start: int, max_offset: int) -> list[int]:
    return [match.end() for match in pattern.finditer(sentence, start + limits.MIN_CLAUSE_CHARS, max_offset)]
