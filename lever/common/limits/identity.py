"""Limits on tickets, keys and certificates."""

from lever.common.limits import KIB

TICKET_TTL_SECONDS = 24 * 3600.0  # from `lever ticket` to the ticket's expiry
MAX_TICKET_BYTES = 16 * KIB  # a ticket file; a real one is under 1 KiB
MAX_CSR_BYTES = 4 * KIB  # a certificate request; a real one is under 0.5 KiB
MAX_AGENT_KEYS = 64  # enrolled for one agent; one more replaces the key that was renewed longest ago
BACKDATE_SECONDS = 3600.0  # a certificate is valid this long before its issue, for a peer whose clock is behind
CA_VALIDITY_SECONDS = 100 * 365 * 86400.0  # before and after the CA's creation, to tolerate any clock error
REISSUE_RETRY_DELAY_SECONDS = 1.0  # after the broker failed to save a new certificate of its own
MAX_AUDITED_REFUSALS = 30  # of enrolment or renewal, per agent and window; unknown callers share one quota
AUDITED_REFUSALS_WINDOW_SECONDS = 60.0  # the window of MAX_AUDITED_REFUSALS
