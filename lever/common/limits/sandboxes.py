"""Limits on what a tool's sandbox mounts, and on its reports of blocked access."""

from lever.common.limits import KIB

NEIGHBOR_ENTRIES = 256  # beside a script; in a larger directory only the script is mounted
SHIM_QUERY_TIMEOUT_SECONDS = 5  # for a version manager to name the program behind a shim
DENIALS_PER_TOOL = 8  # retained for `lever status`; the oldest is dropped first
DENIALS_PER_ERROR = 3  # added to one call's error
DENIAL_SCAN_CHARS = 16 * KIB  # of a failed call's error, and of its arguments, searched for paths and ports
DENIAL_SCAN_PATHS = 32  # checked for one failed call
DENIAL_PATH_CHARS = 512  # a longer path is not reported
