"""Limits of the monitor that enforces `memory`, `processes` and `timeout` on a sandbox."""

from lever.common.limits import KIB, MIB

POLL_MIN_SECONDS = 0.05  # between polls of a sandbox that has no headroom
POLL_MAX_SECONDS = 1.0  # between polls, however large the headroom
ALLOCATION_PER_SECOND_BYTES = 8192 * MIB  # the assumed fastest allocation, which turns headroom into a poll interval
CREATION_PER_SECOND_PROCESSES = 10_000  # the same for processes and threads
MEASUREMENT_MAX_AGE_SECONDS = 2.0  # before a sandbox is measured again although the host's usage has not grown
MEASUREMENT_CPU_PERCENT = 25  # of one core, for more frequent measurements than that
CONFIRMATION_DELAY_SECONDS = 0.03  # between the two measurements that must both exceed `memory`
TMPFS_INODE_BYTES = 1 * KIB  # of kernel memory, charged for each file in a tmpfs
RLIMIT_MARGIN_PROCESSES = 256  # above `processes`, where the kernel itself refuses to fork
TIMEOUT_GRACE_SECONDS = 2.0  # from SIGTERM to SIGKILL when a run's timeout expires
KILL_WAIT_SECONDS = 10.0  # for the processes of a killed sandbox to exit
PUBLISHED_CONNECTIONS = 256  # open at once to a run's published ports; further ones wait
RUN_REPORT_SECONDS = 2.0  # for the broker to record how a run ended
MONITOR_EXIT_SECONDS = 1.0  # for a jail to exit after its monitor has, before it is killed
PUBLISH_WAIT_SECONDS = 10.0  # for the jail to listen on a published port, before a client is disconnected
PUBLISH_RETRY_SECONDS = 0.1  # between attempts to connect to it
