"""Ordinary git work in a jail succeeds, and its harmless settings reach the host."""

import pytest

from tests.integration.workspace.repositories import run_in_jail, run_on_host
from tests.support.waiting import wait_until

COMMIT_SETTINGS = "mkdir .vscode; echo {} > .vscode/settings.json; git add .; git commit -qm settings"


def test_workspace_has_its_host_path(instance, repository):
    assert run_in_jail(instance, "pwd; cd /workspace; pwd -P").stdout == f"{repository}\n" * 2


def test_git_commands_succeed_and_tracking_persists(instance, repository):
    run_on_host(repository, "echo '# a comment' >> .git/config; git config core.pager less")
    script = """set -e
        git init -q --bare /tmp/remote; git remote add origin /tmp/remote; git push -qu origin main
        git checkout -qb draft --track origin/main; git branch -m topic
        git branch -q --track unused origin/main; git branch -qd unused
        echo two > file; git stash -q; git stash pop -q; git commit -qam second
        git rebase -q --exec 'sleep 0.3' --exec 'echo executed' origin/main; git gc -q
    """
    result = run_in_jail(instance, script)
    assert result.stdout == "executed\n"
    assert not any(word in result.stderr for word in ("error", "warning", "lever:"))
    assert run_on_host(repository, "git config --get-regexp '^(branch|remote|core.pager)' | sort").splitlines() == [
        "branch.main.merge refs/heads/main",
        "branch.main.remote origin",
        "branch.topic.merge refs/heads/main",
        "branch.topic.remote origin",
        "core.pager less",
        "remote.origin.fetch +refs/heads/*:refs/remotes/origin/*",
        "remote.origin.url /tmp/remote",
    ]
    assert "# a comment" in (repository / ".git/config").read_text()


def test_clone_keeps_harmless_settings_and_loses_others(instance, repository):
    script = "git clone -q . copy; cd copy; git config user.name Agent; git config core.pager planted"
    assert "core.pager" in run_in_jail(instance, script).stderr
    script = "git config user.name; git rev-parse --abbrev-ref @{u}; git config core.pager || git status --short"
    assert run_on_host(repository / "copy", script) == "Agent\norigin/main\n"
    assert "planted" in (repository / "copy/.git/config.lever-disarmed").read_text()


def test_new_worktree_and_submodule_are_left_intact(instance, repository):
    run_on_host(repository, COMMIT_SETTINGS)
    script = """set -e
        git worktree add -q .claude/worktrees/task
        git init -q /tmp/library; git -C /tmp/library commit -q --allow-empty -m first
        git -c protocol.file.allow=always submodule add -q /tmp/library library
    """
    assert "lever:" not in run_in_jail(instance, script).stderr
    assert (
        run_on_host(repository, "git -C .claude/worktrees/task status --short; git -C library log --format=%s")
        == "first\n"
    )


def test_git_mv_crosses_the_parent_of_a_protected_file(instance, repository):
    run_on_host(repository, "mkdir -p app/web; touch app/web/.envrc")
    run_in_jail(instance, "git mv file app/web/file")
    assert (repository / "app/web/file").exists()


def test_host_config_has_only_harmless_settings_during_the_run(instance, repository):
    script = "git config core.pager planted; git config user.name Agent; echo ready; read x"
    with instance.running("manager", script) as process:
        wait_until(lambda: "Agent" in (repository / ".git/config").read_text())
        assert "planted" not in (repository / ".git/config").read_text()
        process.communicate("\n", timeout=60)


@pytest.mark.parametrize(
    "script",
    [": > .git/config", "git config extensions.objectformat sha256; git config core.bare true", "git config gc.auto x"],
)
def test_damage_to_the_config_is_not_merged(instance, repository, script):
    run_on_host(repository, "git remote add origin https://example.com/a.git")
    original = (repository / ".git/config").read_text()
    assert f"disarmed {repository}/.git/config" in run_in_jail(instance, script, check=False).stderr
    assert (repository / ".git/config").read_text() == original


def test_changed_remote_is_reported_and_backed_up(instance, repository):
    run_on_host(repository, "git remote add origin https://example.com/a.git")
    assert "changed remote.origin.url" in run_in_jail(instance, "git remote set-url origin /other").stderr
    assert "example.com" in (repository / ".git/config.lever-backup").read_text()


def test_stash_round_trips_the_owners_edit_of_a_protected_directory(instance, repository):
    run_on_host(repository, f"{COMMIT_SETTINGS}; echo owner > .vscode/settings.json")
    result = run_in_jail(instance, "set -e; echo two > file; git stash -q; git stash pop -q; git status --short")
    assert (result.stdout, result.stderr) == (" M .vscode/settings.json\n M file\n", "")


def test_change_to_a_private_directory_copy_is_kept_beside_the_original(instance, repository):
    run_on_host(repository, f"{COMMIT_SETTINGS}; echo owner > .vscode/settings.json")
    assert "disarmed" in run_in_jail(instance, "echo agent > .vscode/settings.json").stderr
    assert run_on_host(repository, "cat .vscode/* .vscode.lever-disarmed/*") == "owner\nagent\n"


def test_husky_can_regenerate_its_scripts_in_the_jail_only(instance, repository):
    run_on_host(repository, "mkdir -p .husky/_; echo owner > .husky/_/h; git config core.hooksPath .husky/_")
    script = "set -e; git config core.hooksPath .husky/_; rm .husky/_/h; echo agent > .husky/_/h"
    assert run_in_jail(instance, script).stderr == ""
    assert (repository / ".husky/_/h").read_text() == "owner\n"


def test_branch_that_adds_a_protected_directory_can_be_rebased(instance, repository):
    run_on_host(repository, f"git checkout -qb topic; {COMMIT_SETTINGS}; git checkout -q main")
    script = """set -e
        git commit -q --allow-empty -m next; git checkout -q topic; sleep 0.3
        git status --short; git rebase -q main; git checkout -q main
    """
    result = run_in_jail(instance, script)
    assert result.stdout == "" and "disarmed" not in result.stderr


def test_owners_merge_and_signing_setting_survive_a_busy_run(instance, repository):
    run_on_host(repository, "echo old > .envrc; git add .; git commit -qm old; git checkout -qb topic")
    run_on_host(repository, "echo new > .envrc; git commit -qam new; git checkout -q main")
    script = """echo ready
        until grep -q new .envrc && ! touch .envrc && test -L .git/config && git config tag.gpgsign; do sleep 0.01; done
    """
    with instance.running("manager", script) as run:
        run_on_host(repository, "git merge -q topic; git config tag.gpgsign true")
        assert "disarmed" not in run.communicate(timeout=30)[1]
    assert run_on_host(repository, "git status --short; git config tag.gpgsign") == "true\n"
