"""Limits on ranking ops and skills against a message."""

MAX_MESSAGE_CHARS = 2000  # read of a message: half from its start, half from its end
MAX_MESSAGE_WORDS = 96  # distinct ones, searched for
MAX_MESSAGE_CLAUSES = 4  # matched on their own, beside the whole message
MAX_MESSAGE_TOKENS = 64  # read by the model
MAX_KEYWORD_TOKENS = 48  # of a message without its filler words
MAX_CLAUSE_TOKENS = 16  # of one clause, read by the model
MAX_FIELD_CHARS = 2000  # read of a description, and of an op's parameters
MAX_INSTRUCTIONS_CHARS = 300  # read of a tool's instructions
MAX_ITEM_TOKENS = 128  # read by the model
MAX_RANKED_ITEMS = 100  # in one ranking
MAX_CACHED_INDEXES = 32  # distinct lists of items, in memory
MAX_CACHED_VECTORS = 50_000  # on disk; the oldest is evicted
VECTOR_WRITE_BATCH_SIZE = 64  # in one write
CACHE_BUSY_TIMEOUT_SECONDS = 2.0  # for another process to finish its write
MODEL_RETRY_DELAY_SECONDS = 300.0  # after the model failed to load
