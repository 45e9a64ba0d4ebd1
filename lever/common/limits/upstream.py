"""Limits on HTTP connections to tools."""

from lever.common.limits import KIB

MAX_REDIRECTS = 5  # followed for one request
MAX_CACHED_REDIRECTS = 16  # for one URL
DRAIN_TIMEOUT_SECONDS = 1.0  # for a stream to end after its response, before the connection is closed
ENDPOINT_TIMEOUT_SECONDS = 10.0  # from requesting an HTTP+SSE stream to its `endpoint` event
POST_TIMEOUT_SECONDS = 30.0  # for a server to accept a notification or a response
MAX_BACKGROUND_POSTS = 1024  # in flight to one server; more are dropped
CLOSE_TIMEOUT_SECONDS = 1.0  # for last messages, and for ending a session
REOPEN_DELAY_INITIAL_SECONDS = 0.1  # the delay before a stream is reopened; it doubles with each failure
REOPEN_DELAY_MAX_SECONDS = 10.0  # the maximum delay before a stream is reopened
STREAM_STABLE_SECONDS = 10.0  # stream uptime after which the reopen delay is reset
MAX_RESUME_ATTEMPTS = 3  # consecutive failures to resume the stream of a request
TCP_KEEPALIVE_IDLE_SECONDS = 60  # idle time before the first TCP keep-alive probe
MAX_EXCERPT_CHARS = 200  # of server output quoted in an error message
MAX_EXCERPT_SOURCE_BYTES = 64 * KIB  # the part of a body from which they are taken
READ_BATCH_MAX_LINES = 128  # read before yielding to the event loop; also for pipes
READ_BATCH_DELAY_SECONDS = 0.002  # between those batches
MAX_LOGGED_INVALID_LINES = 1000  # non-JSON-RPC lines logged within INVALID_LINE_WINDOW_SECONDS
INVALID_LINE_WINDOW_SECONDS = 10.0  # the window of MAX_LOGGED_INVALID_LINES
DISCOVER_RESTART_TIMEOUT_SECONDS = 5.0  # no response after `server/discover`; restart without it
MAX_SPURIOUS_CHANGE_NOTIFICATIONS = 5  # consecutive, before calls stop waiting for a new listing
IDLE_RELIST_INTERVAL_SECONDS = 1.0  # between reads of such a list
LIVENESS_IDLE_THRESHOLD_SECONDS = 0.5  # a tool idle this long when a call is abandoned gets a liveness check
