"""Limits on one read. They are defined here because a tool imports only lever.captool."""

from lever.captool import MIB

DEFAULT_ROWS = 100  # when the call gives no limit
MAX_ROWS = 1000  # a higher limit is lowered to this
MAX_RESULT_BYTES = 4 * MIB  # the rows of one result, as JSON
MAX_VALUE_BYTES = 16 * MIB  # the largest value that SQLite may load or build
QUERY_TIMEOUT_SECONDS = 5.0  # one query, excluding lock waits
LOCK_TIMEOUT_SECONDS = 2.0  # the wait for a writer to release its lock
MAX_WHERE_VALUES = 5000  # in one `where`; SQLite binds at most 32766
MAX_PATTERN_CHARS = 200  # a `like` pattern; SQLite cannot be interrupted while it matches one
PROGRESS_CHECK_INSTRUCTIONS = 1000  # SQLite instructions between deadline checks
