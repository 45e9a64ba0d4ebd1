"""Limits of the run history, of snapshots and of worktree runs."""

from lever.common.limits import MIB

MAX_RETAINED_RUNS = 500  # finished runs in the history; the oldest is deleted with its log, changes and worktree
RUN_RETENTION_SECONDS = 30 * 86400  # before a finished run is deleted from the history
STOP_GRACE_SECONDS = 5.0  # between SIGTERM and SIGKILL in `lever stop`
STOP_TIMEOUT_SECONDS = 15.0  # for `lever stop` or `lever revoke` to see a run finish after its jail was killed
MAX_SNAPSHOT_FILE_BYTES = 32 * MIB  # of a file whose content a snapshot stores; a larger one is compared by metadata
MAX_SNAPSHOT_READ_BYTES = 512 * MIB  # of new content in one snapshot, smallest files first
MAX_SNAPSHOT_ENTRIES = 300_000  # in a snapshot; further new directories are left out
MAX_SNAPSHOT_DEPTH_LEVELS = 100  # of nested directories in a snapshot; deeper ones are left out
MAX_UNDO_BACKUP_BYTES = 1024 * MIB  # of a file that `lever undo` stores before it replaces or deletes it
MAX_RETAINED_CONTENT_BYTES = 2048 * MIB  # of changed files for one directory; the changes of older runs expire
MAX_SNAPSHOT_PACKS = 32  # in a snapshot repository before it is compacted
COMPACTION_SLACK_BYTES = 256 * MIB  # in a snapshot repository beside its largest pack before it is compacted
SNAPSHOT_NOTICE_SECONDS = 2.0  # before `lever run` says that it is waiting for the snapshot
SNAPSHOT_TIMEOUT_SECONDS = 600.0  # for one snapshot, or for the lock on its repository
ORPHANED_SNAPSHOT_DELAY_SECONDS = 1.0  # for the jail of a killed `lever run` to end, before the final snapshot
GIT_TIMEOUT_SECONDS = 600.0  # for one git command, such as the clone of a worktree run
MAX_LISTED_PATHS = 20  # in one list that `lever diff` or `lever undo` prints on standard error
