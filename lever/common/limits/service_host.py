"""Limits on service hosts, and on the links to them."""

from lever.common.limits import MIB

HEARTBEAT_INTERVAL_SECONDS = 1.0  # between heartbeats from each end of a link
MAX_MISSED_HEARTBEATS = 4  # intervals without data before the link is considered lost
HANDSHAKE_TIMEOUT_SECONDS = 4.0  # a TCP connection and its TLS handshake
# in their handshake; one more drops the oldest from the address that has the most
MAX_UNAUTHENTICATED_CONNECTIONS = 256
UNPAIRED_LOG_INTERVAL_SECONDS = 10.0  # between log lines about unpaired keys
ACCEPT_RETRY_DELAY_SECONDS = 0.1  # after a failure to accept, as when no descriptor is left
MAX_BROKER_LINKS = 4096  # of one broker: it has one for each agent and tool
MAX_TOOL_AGENTS = 256  # of one broker, that have a process of one tool
MAX_LINK_REQUESTS = 4096  # in flight on one link
MAX_ENVELOPE_BYTES = 1 * MIB  # what the link may add to a message of the largest size
CALL_TOKEN_TTL_SECONDS = 60.0  # the token that a service host mints for one captool call
MAX_ERROR_MESSAGE_CHARS = 2000  # of an error message from a service host
