"""Limits of `lever-agent` and its gateway."""

from lever.common.limits import KIB, MIB

MAX_STATE_FILE_BYTES = 256 * KIB  # a ticket, or a file in the agent's state directory
MAX_HARNESS_FILE_BYTES = 256 * MIB  # a harness's settings; Claude Code keeps history in its own
MAX_GATEWAY_LOG_BYTES = 1 * MIB  # the gateway's log, of which one older copy is retained
STATE_LOCK_TIMEOUT_SECONDS = 60.0  # for another `lever-agent` to release the same state directory
GATEWAY_START_TIMEOUT_SECONDS = 20.0  # from starting a gateway until it listens
GATEWAY_PROBE_TIMEOUT_SECONDS = 5.0  # a running gateway that does not respond in this time is replaced
GATEWAY_STOP_TIMEOUT_SECONDS = 3.0  # after SIGTERM, and again after SIGKILL
BROKER_WAIT_TIMEOUT_SECONDS = 3.0  # for a stopped broker to restart, before a call is refused
RETRY_POLL_INTERVAL_SECONDS = 0.05  # between attempts to acquire a lock or reach the broker
BROKER_API_TIMEOUT_SECONDS = 30.0  # for an enrolment, renewal or token request
READ_IDLE_TIMEOUT_SECONDS = 3600.0  # without data on a call; the broker cancels a call at its tool's timeout
CERT_RENEWAL_MARGIN_SECONDS = 60.0  # a certificate this close to expiry is renewed before use
CLOCK_POLL_INTERVAL_SECONDS = 0.5  # between reads of the wall clock; a timer would pause during system sleep
RENEW_RETRY_DELAY_SECONDS = 2.0  # after a renewal that did not reach the broker
RENEW_REFUSED_DELAY_SECONDS = 600.0  # after a refused renewal; each attempt adds an audit record
GRANT_LONG_POLL_SECONDS = 25.0  # a long poll for grant changes; below BROKER_API_TIMEOUT_SECONDS
GRANT_POLL_RETRY_DELAY_SECONDS = 1.0  # after a long poll failed to reach the broker
GRANT_POLL_REFUSED_DELAY_SECONDS = 60.0  # after the broker refused a long poll
TOKEN_RENEWAL_MARGIN_SECONDS = 30.0  # before expiry, or a tenth of the token's lifetime if less
MAX_CACHED_OPS = 1024  # ops with cached tokens; the least recently fetched is evicted
HOOK_TIMEOUT_SECONDS = 4.0  # for a prompt to be routed; longer than the broker's routing timeout
HOOK_HARNESS_TIMEOUT_SECONDS = 6  # the harness's timeout for an unresponsive gateway
HOOK_START_TIMEOUT_SECONDS = 2.0  # for a new client to subscribe to list changes while a prompt waits
HOOK_SETTLE_DELAY_SECONDS = 0.05  # for the client to process the list it received
MAX_HOOK_PROMPT_CHARS = 8000  # of a longer prompt, the start and the end are routed
