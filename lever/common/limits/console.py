"""Limits on the console."""

from lever.common.limits import KIB, MIB

LINK_TTL_SECONDS = 300  # from printing a link to opening it
MAX_LINKS = 32  # unredeemed links; the oldest is evicted
SESSION_TTL_SECONDS = 12 * 3600  # from opening a link until a new one is needed
MAX_SESSIONS = 32  # of each role; one more ends the oldest
MAX_SESSION_REQUESTS = 32  # in progress at once
MAX_ROLE_REQUESTS = 128  # in progress at once, over all sessions of a role
MAX_ROLE_BODY_BYTES = 128 * MIB  # the bodies of those requests together
START_TIMEOUT_SECONDS = 10.0  # for the console process to become ready
RESTART_DELAY_SECONDS = 0.5  # before the console process is restarted; doubles after each failed start
MAX_RESTART_DELAY_SECONDS = 30.0  # the longest such delay
MAX_UNAUTHENTICATED_BODY_BYTES = KIB  # a request that is not an owner's or a viewer's
MAX_DICTATION_BYTES = 24 * MIB  # a recording in base64: 9 minutes of 16-bit mono WAV at 16 kHz, or 3 at 48 kHz
SAMPLE_INTERVAL_SECONDS = 0.25  # between checks for changes during a long poll
BUSY_TOPIC_INTERVAL_SECONDS = 1.0  # between reports of a topic that changes with every call
LONG_POLL_TIMEOUT_SECONDS = 20.0  # before a long poll returns with no changes
MAX_LOG_LINES = 2000  # in one response
