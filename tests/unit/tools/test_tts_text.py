"""What lever-tool-tts makes of a text, before any audio."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lever_tool_tts.limits import MAX_FIRST_SEGMENT_CHARS, MAX_SENTENCE_CHARS
from lever_tool_tts.phonemes import phonemize_sentence
from lever_tool_tts.sentences import split_sentences
from tests.support.programs import require_program


@pytest.mark.parametrize(
    ("text", "spoken"),
    [
        ("\ufeff# Plan\r\n\r\nIt is **very**\r\n_good_ ~~now~~", ["Plan.", "It is very good now."]),
        ("Run:\n```sh\nrm -r x\n```\nThen `make_all`.", ["Run:", "Code block omitted.", "Then make all."]),
        ("```\nnever closed", ["Code block omitted."]),
        ("| Name | Qty |\n|---|--:|\n| Tea | 2 |\n| Jam | |", ["Name, Qty.", "Tea, 2.", "Jam."]),
        ("See [the guide](https://example.com/a) and ![a cat](c.png).", ["See the guide and a cat."]),
        ("See [the guide][1].\n\n[1]: https://example.com", ["See the guide."]),
        ("At https://ann:pw@www.example.com/a?b=c. Or <http://example.org/x>!", ["At example.com.", "Or example.org!"]),
        ("Done ✅ 👩🏽‍💻 1️⃣ 🇬🇧!\n\n🎉\n\n---", ["Done 1!"]),
        ("1. Mix\n2. Bake\n\n- [x] Eat", ["1: Mix.", "2: Bake.", "Eat."]),
        ("42.", ["42."]),
        ("One<br>two <b>three</b> &amp; List<int>", ["One two three & List int."]),
        ("If a < b and 2 * 3 >= c, a -> b", ["If a less than b and 2 times 3 at least c, a to b."]),
        (
            "Dr. J. Roe paid $3.50, e.g. Monday. Why? No. 5 won.",
            ["Dr. J. Roe paid $3.50, e.g. Monday.", "Why?", "No. 5 won."],
        ),
        ('He said "No." So did I. Tea etc. is in v1.2.', ['He said "No."', "So did I.", "Tea etc. is in v1.2."]),
        (" \n", []),
    ],
)
def test_text_is_made_fit_to_speak(text, spoken):
    assert split_sentences(text) == spoken
    # `speak` reads each piece again
    assert [split_sentences(entry) for entry in spoken] == [[entry] for entry in spoken]


def test_only_a_long_first_sentence_is_split_early():
    first, rest = "After a long look at the orders,", "I found that three of them were never paid for."
    assert split_sentences(f"{first} {rest} {first} {rest}", quick_start=True) == [first, rest, f"{first} {rest}"]
    assert split_sentences("Yes, of course, it is done.", quick_start=True) == ["Yes, of course, it is done."]
    segments = split_sentences("word " * 500, quick_start=True)
    assert len(segments[0]) <= MAX_FIRST_SEGMENT_CHARS
    assert " ".join(segments).replace(",", "") == "word " * 499 + "word."


@given(st.lists(st.sampled_from([*"[]()<>*_`|#-.,\n \x01é😀", "word", "x" * 300, "http://", "1. "])).map("".join))
def test_any_text_gives_short_plain_pieces(text):
    for segment in split_sentences(text, quick_start=True):
        assert 0 < len(segment) <= MAX_SENTENCE_CHARS
        assert segment.isprintable()
        assert not set(segment) & set("[]<>*`#|😀")


def test_punctuation_is_put_back_and_numbers_stay_whole():
    require_program("espeak-ng")
    transcription = phonemize_sentence("Well, Dr. Roe (a vet) said: is it 1,000.5 at 12:30?", "en")
    assert [mark for mark in transcription if mark in ".,;:!?"] == list(",,,:?")
    assert phonemize_sentence("thousand", "en") in transcription


@pytest.mark.parametrize(
    ("text", "words"),
    [("[[h@loU]]", "h@loU"), ("a \x0150S b", "a 50S b"), ("--version", "version"), ("<audio> one", "audio one")],
)
def test_text_is_never_a_command_to_espeak(text, words):
    require_program("espeak-ng")
    assert phonemize_sentence(text, "en") == phonemize_sentence(words, "en")
