"""Limits of the protection of workspace files."""

from lever.common.limits import KIB, MIB

SCANNED_DIRECTORIES = 500_000  # searched for protected and hidden files before a sandbox starts; more are refused
PROTECTED_MOUNTS = 200  # protected paths mounted read-only, shallowest first; a change to any other is disarmed
HIDDEN_MOUNTS = 400  # hidden files and directories in one sandbox; more are refused
PROTECTED_FILE_BYTES = 4 * MIB  # of a protected file that is compared by content; a larger git config is disarmed
PROTECTED_DIRECTORY_ENTRIES = 2000  # of a protected directory that are compared by content
GIT_INDEX_BYTES = 256 * MIB  # of a git index; with a larger one, every `.env` file counts as untracked
GIT_INCLUDE_FILES = 100  # config files that one repository's config includes, directly or not
SWEEP_INTERVAL_SECONDS = 0.1  # between checks of the protected files, when no inotify event prompts one earlier
GUARD_START_SECONDS = 60.0  # for the guard process to scan the workspace and attach to its sandbox
CONFIG_LOCK_SECONDS = 1.0  # for git to release `config.lock` when a run has ended
REPORT_MESSAGES = 200  # about disarmed files, for one sandbox
INOTIFY_READ_BYTES = 256 * KIB  # of events read at a time
POINTER_BYTES = 4 * KIB  # of a `.git`, `commondir` or `alternates` file; a larger one that a sandbox writes is disarmed
PATH_SYMLINKS = 40  # followed in one path, as in Linux
GUARDED_REPOSITORIES = 40  # that get placeholders and a review of new commits, shallowest first
REPEATED_DISARMS = 25  # of one path; a sandbox that writes it again that often is killed
FINAL_SWEEPS = 5  # when a sandbox has ended, since disarming one path can invalidate a pointer to it
REVIEWED_REFS = 100_000  # of one repository; with more, the report says that its commits were not reviewed
GIT_OUTPUT_BYTES = 64 * MIB  # of one git command that reads a repository for the guard
GIT_REVIEW_SECONDS = 10.0  # for one such command before a sandbox starts or after it ends
GIT_LOOKUP_SECONDS = 2.0  # in total while a sandbox runs, to find changed files in earlier commits
LOOKUP_COMMITS = 200  # branch tips that are searched for a changed file
COPIED_DIRECTORY_BYTES = 16 * MIB  # of a protected directory of which a sandbox gets a private copy
