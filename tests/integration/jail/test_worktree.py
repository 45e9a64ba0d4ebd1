"""`lever run --worktree`, on a real repository."""

import re
import subprocess

import pytest

from tests.support.programs import require_program


def run_git(repository, *arguments):
    return subprocess.check_output([require_program("git"), "-C", repository, *arguments], text=True).strip()


@pytest.fixture(scope="module")
def repository(jails):
    path = jails.tree / "b"
    (path / "file").write_text("base\n")
    run_git(path, "init", "--quiet")
    run_git(path, "config", "user.name", "Owner")
    run_git(path, "config", "user.email", "owner@example.com")
    run_git(path, "add", "file")
    run_git(path, "commit", "--quiet", "--message", "base")
    return path


def run_in_worktree(jails, script):
    result = jails.run_lever("run", "--worktree", "b", "--", "sh", "-ec", script)
    return re.search(r"run (\w+):", result.stderr)[1], result


def test_three_detached_runs_leave_three_branches(jails, repository):
    barrier = "touch ~/started-{0}; until test $(ls ~/started-* | wc -l) = 3; do sleep 0.1; done"
    script = f"{barrier}; echo {{0}} > file; git commit -qam change-{{0}}"
    run_ids = [
        jails.run_lever("run", "--worktree", "--detach", "b", "--", "sh", "-c", script.format(index)).stdout.strip()
        for index in range(3)
    ]
    for index, run_id in enumerate(run_ids):
        assert f"lever/{run_id}" in jails.run_lever("wait", run_id).stderr
        assert run_git(repository, "log", "--format=%an %s", f"lever/{run_id}") == f"Owner change-{index}\nOwner base"
        assert run_git(repository, "show", f"lever/{run_id}:file") == str(index)
    assert run_git(repository, "status", "--porcelain") == ""
    assert not list(jails.state.glob("run-history/*/worktree"))
    assert "+2" in jails.run_lever("diff").stdout.split()


def test_uncommitted_changes_are_committed_and_the_original_is_not_visible(jails, repository):
    run_id, result = run_in_worktree(jails, f"test ! -e {repository}; echo new > /workspace/untracked")
    assert "left uncommitted" in result.stderr
    assert run_git(repository, "show", f"lever/{run_id}:untracked") == "new"


def test_host_git_does_not_obey_the_config_of_the_clone(jails, repository, tmp_path):
    jails.config["workers"][1]["jail"] = {"unprotect": [".git"]}
    jails.reload()
    command = f"touch {tmp_path}/ran; cat"
    try:
        run_id, _ = run_in_worktree(
            jails,
            f"git config filter.x.clean '{command}'; git config core.fsmonitor '{command}'\n"
            "echo '* filter=x' > .gitattributes; echo changed > file",
        )
    finally:
        del jails.config["workers"][1]["jail"]
        jails.reload()
    assert run_git(repository, "show", f"lever/{run_id}:file") == "changed"
    assert not (tmp_path / "ran").exists()


def test_clone_with_commits_on_another_branch_is_kept(jails, repository):
    run_id, result = run_in_worktree(jails, "git switch -qc side; git commit -qm side --allow-empty; git switch -q -")
    assert "no branch" in result.stderr
    assert run_git(re.search(r"kept in (.*)\.\n", result.stderr)[1], "log", "-1", "--format=%s", "side") == "side"
    assert run_git(repository, "branch", "--list", f"lever/{run_id}") == ""


def test_malformed_tree_is_not_imported(jails, repository):
    script = (
        "tree=$(printf '100644 blob %s\\t.git\\n' $(git rev-parse HEAD:file) | git mktree)\n"
        "git update-ref HEAD $(git commit-tree -p HEAD -m malformed $tree)"
    )
    branches = run_git(repository, "branch")
    result = jails.run_lever("run", "--worktree", "b", "--", "sh", "-ec", script, check=False)
    assert (result.returncode, "were not returned" in result.stderr) == (1, True)
    assert run_git(repository, "branch") == branches


def test_directory_without_a_repository_is_refused(jails):
    result = jails.run_lever("run", "--worktree", "a", "--", "echo", "ran", check=False)
    assert (result.returncode, result.stdout, "needs a git repository" in result.stderr) == (1, "", True)


def test_pointer_to_another_repository_is_refused(jails, repository):
    (pointer := jails.tree / "team/a/.git").write_text(f"gitdir: {repository}/.git\n")
    result = jails.run_lever("run", "--worktree", "a", "--", "cat", "file", check=False)
    pointer.unlink()
    assert (result.returncode, result.stdout, "needs a git repository" in result.stderr) == (1, "", True)
