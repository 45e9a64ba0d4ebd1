"""Limits on the chat."""

from lever.common.limits import KIB, MIB

MAX_MESSAGE_CHARS = 100_000  # of one message of the owner's
MAX_MENTIONS = 32  # in one message
CHAT_START_TIMEOUT_SECONDS = 90.0  # for a jail to boot and its command to open a session
CANCEL_TIMEOUT_SECONDS = 3.0  # for an agent to end a cancelled turn, before its jail is killed
HARNESS_EXIT_TIMEOUT_SECONDS = 1.0  # for a command that has closed its output to exit
IDLE_TIMEOUT_SECONDS = 30 * 60  # a jail with no turn for this long is terminated
MAX_LINE_BYTES = 4 * MIB  # one message from the agent
MAX_UNREAD_BYTES = 2 * MIB  # written to the agent, and not yet read by it
MAX_LINES_PER_SECOND = 2000  # read from the agent; faster output is throttled
MAX_BYTES_PER_SECOND = 8 * MIB  # read from the agent; faster output is throttled
MAX_BURST_SECONDS = 0.02  # burst allowed above those rates
MAX_REPLY_CHARS = 1_000_000  # of text and thought in one turn
MAX_QUOTE_CHARS = 500  # of agent output quoted in an error
MAX_CHUNK_CHARS = 16 * KIB  # chunks that no page has fetched are merged up to this size
MAX_RETAINED_EVENTS = 20_000  # of one conversation; the oldest is evicted
MAX_RETAINED_EVENT_BYTES = 8 * MIB  # of one conversation's events; the oldest is evicted
MAX_PAGE_EVENTS = 1000  # in one response
EVENT_BATCH_DELAY_SECONDS = 0.03  # from a change to the long-poll response, to batch events
AUDIT_POLL_INTERVAL_SECONDS = 0.1  # between reads of the audit log during a turn
MAX_AUDIT_POLL_ROWS = 500  # in one such read
