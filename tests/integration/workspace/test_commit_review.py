"""Commits and index entries that carry a protected or hidden file are reported."""

import re
from pathlib import Path

import pytest

from tests.integration.workspace.repositories import run_in_jail, run_on_host

STAGE = "git update-index --add --cacheinfo 100755,$(echo planted | git hash-object -w --stdin),"


@pytest.mark.parametrize("path", [".githooks/post-checkout", "app/.claude/settings.json"])
def test_commit_that_plants_a_protected_file_is_reported(instance, repository, path):
    run_on_host(repository, "git config core.hooksPath .githooks; git pack-refs --all")
    script = f"""
        export GIT_INDEX_FILE=/tmp/index; git read-tree HEAD; {STAGE}{path}
        git branch feature $(git commit-tree -p HEAD -m planted $(git write-tree))
    """
    assert f"a new commit on feature changes protected files: {path}." in run_in_jail(instance, script).stderr


def test_staged_protected_file_is_reported(instance, repository):
    assert "the index changes protected files: .envrc." in run_in_jail(instance, f"{STAGE}.envrc").stderr


def test_commit_of_the_owners_edit_is_not_reported(instance, repository):
    run_on_host(repository, "echo owner > .envrc")
    assert run_in_jail(instance, "git add -A; git commit -qm work").stderr == ""


def test_unreadable_commits_are_reported(instance, repository):
    script = "git commit -q --allow-empty -m work; rm -f .git/objects/$(git rev-parse HEAD: | sed 's,..,&/,')"
    assert "were not reviewed" in run_in_jail(instance, script).stderr


def test_committed_hidden_file_is_backed_up(instance, repository):
    run_on_host(repository, "echo secret > .env")
    report = run_in_jail(instance, "git add -f .env; git commit -qm work").stderr
    assert Path(re.search(r"A copy is in (\S+)\.", report)[1]).read_text() == "secret\n"
