"""Limits on text and speech."""

DEFAULT_MAX_TEXT_CHARS = 20_000  # default of --max-chars
MAX_TEXT_CHARS = 100_000  # upper bound of --max-chars
MAX_SPEAK_CHARS = 2000  # of the text of one `speak`
MAX_SPEAK_PHONEMES = 6000  # of one `speak`: at the slowest speed, its audio still fits in a message
MAX_INFERENCE_PHONEMES = 400  # in one run of the model, whose memory grows with their square
MAX_SENTENCE_CHARS = 240  # a longer sentence is split
FIRST_SEGMENT_TARGET_CHARS = 60  # a longer first sentence is split at a clause, so that the first audio comes soon
MAX_FIRST_SEGMENT_CHARS = 100  # and between words, if no clause ends by then
MIN_CLAUSE_CHARS = 12  # minimum length of a segment after a split
MAX_MARKUP_CHARS = 2000  # of a paragraph, parsed for links and emphasis at once
ESPEAK_TIMEOUT_SECONDS = 10.0  # for the phonemes of one sentence
MIN_SPEED, MAX_SPEED = 0.5, 2.0  # times the voice's own speed
