"""Limits on approved definitions."""

MAX_APPROVED_VARIANTS = 256  # approved definitions stored per op; the oldest is evicted
MAX_WARNED_OPS = 5  # ops named in one warning
MAX_DIFF_LINES = 2_000  # a longer definition is shown in full, since a diff can take quadratic time
