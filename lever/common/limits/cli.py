"""Limits on the owner's command line."""

from lever.common.limits import KIB, MIB

MAX_ADMIN_RESPONSE_BYTES = 64 * MIB  # one response from the broker's admin socket
ADMIN_TIMEOUT_SECONDS = 15.0  # an admin request that waits for nothing
SETTLE_TIMEOUT_SECONDS = 180.0  # an admin request that waits for tools to start
BROKER_START_TIMEOUT_SECONDS = 60.0  # from starting a broker until it listens
MAX_START_REPORT_BYTES = 1 * MIB  # a starting broker's report to `lever up`
BROKER_STOP_TIMEOUT_SECONDS = 20.0  # for a broker to stop, before escalating
BROKER_EXIT_TIMEOUT_SECONDS = 2.0  # for a broker to exit after it releases its lock
BROKER_POLL_INTERVAL_SECONDS = 0.02  # between checks of a broker that is starting or stopping
FOLLOW_POLL_INTERVAL_SECONDS = 0.1  # between reads of a log or the audit log with --follow
DEFAULT_DISPLAYED_LINES = 100  # of a log or the audit trail, when -n is not given
TICKET_FREE_SPACE_BYTES = 8 * KIB  # free disk space required before a ticket is issued
LOW_DISK_BYTES = 100 * MIB  # `lever doctor` reports less free space than this
DEMO_STEP_TIMEOUT_SECONDS = 60.0  # one command of `lever demo`
BROWSER_TIMEOUT_SECONDS = 3.0  # for the program that opens a page to be started
