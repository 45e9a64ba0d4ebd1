"""Limits on credentials and on masking them."""

from lever.common.limits import KIB

MAX_CREDENTIAL_BYTES = 16 * KIB  # in a file or given to `lever secret set`; no more than MASK_MARGIN_BYTES
MAX_STORED_SECRET_BYTES = 256 * KIB  # in the store, where lever's own records hold several tokens
MIN_MASKED_CHARS = 6  # shorter values occur too often in ordinary text
MIN_MASKED_LINE_CHARS = 16  # of one line of a credential that has several
MAX_MASKED_ESCAPE_LEVELS = 8  # of nested escaping, such as JSON inside a JSON string
SHORTEST_STRONG_CHARS = 8  # a shorter credential is weak: it is masked only in its own tool's output
SHORTEST_STRONG_PHRASE_CHARS = 16  # the same, for a credential that is made of words or is a number
SHORTEST_DETECTED_CHARS = 20  # of a key that `lever add` recognises by its format or entropy alone
