"""Limits on plugins, and on a tool's deployments."""

from lever.common.limits import MIB

MAX_PLUGINS = 200  # in one instance
MAX_PLUGIN_ENTRIES = 10_000  # files and directories in one plugin
MAX_PLUGIN_BYTES = 256 * MIB  # of those files, together
MAX_VERSION_CHARS = 64  # a plugin's version
MAX_DEPLOYMENTS = 8  # of one tool
SLOW_START_THRESHOLD_SECONDS = 5.0  # for a deployment to start, before the next is started too
FAILBACK_DELAY_INITIAL_SECONDS = 3.0  # healthy time before failback; doubles with each new failure
FAILBACK_DELAY_MAX_SECONDS = 300.0  # serving this long also resets the delay
