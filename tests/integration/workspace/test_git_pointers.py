"""The files through which git finds its config and hooks cannot be created or redirected."""

import os

import pytest

from tests.integration.workspace.repositories import run_in_jail, run_on_host

SUBMODULE = """
git init -q .git/library; git -C .git/library commit -q --allow-empty -m first
git -c protocol.file.allow=always submodule add -q ./.git/library sub; rm -rf .git/library
"""


def test_missing_files_cannot_be_created_and_no_placeholder_remains(instance, repository):
    run_on_host(repository, f"{SUBMODULE} git config core.hooksPath tools/git; git config include.path ../extra")
    run_on_host(repository, "rm -r .git/hooks")
    list_files = "find . -path ./.git/objects -prune -o -print | sort"
    files_before = run_on_host(repository, list_files)
    script = """
        for path in .git/commondir .git/modules/sub/commondir .git/hooks/pre-commit tools/git/pre-commit extra; do
            echo planted > $path && echo $path
        done
        git status --short --untracked-files=all | grep '?'; git -C sub status --short
    """
    assert run_in_jail(instance, script).stdout == ""
    assert run_on_host(repository, list_files) == files_before


def test_host_git_works_with_the_placeholders_until_the_last_run_ends(instance, repository):
    run_on_host(repository, SUBMODULE)
    script = "echo ready; read x; echo ../other > .git/commondir || echo refused"
    with instance.running("manager", script) as run:
        run_in_jail(instance, ":")
        commands = "git commit -qm sub; git submodule -q update; git status -s; git -C sub rev-parse --show-toplevel"
        assert run_on_host(repository, commands) == f"{repository}/sub\n"
        assert run.communicate("\n", timeout=30)[0] == "refused\n"
    assert not (repository / ".git/commondir").exists()


def test_run_that_keeps_writing_a_protected_file_is_killed(instance, repository):
    result = run_in_jail(instance, "while :; do [ -e .envrc ] || echo planted > .envrc; done", check=False)
    assert result.returncode != 0
    assert f"killed, because it kept writing the protected {repository}/.envrc" in result.stderr


def test_new_pointer_to_a_missing_git_directory_is_disarmed(instance, repository):
    run_in_jail(instance, "mkdir sub; echo 'gitdir: ../target' > sub/.git")
    assert os.listdir(repository / "sub") == [".git.lever-disarmed"]


@pytest.mark.parametrize(
    "setup",
    [
        "mkdir sub; echo 'gitdir: ../target/.git' > sub/.git",
        "echo $PWD/target/objects > .git/objects/info/alternates",
        "git init -q --bare .git/modules/sub; git -C .git/modules/sub config core.worktree ../../../target",
    ],
)
def test_symlink_that_redirects_an_existing_pointer_is_disarmed(instance, repository, tmp_path, setup):
    run_on_host(repository, setup)
    assert "disarmed the symlink" in run_in_jail(instance, f"ln -s {tmp_path} target").stderr
    assert not os.path.lexists(repository / "target")
    assert (repository / "target.lever-disarmed").read_text() == f"{tmp_path}\n"


@pytest.mark.parametrize("directory", [".", "app"])
def test_directory_that_becomes_a_git_directory_loses_only_its_head(instance, repository, directory):
    run_on_host(repository, f"mkdir -p {directory}/hooks; cd {directory}; touch config hooks/use.ts; ln -s config link")
    run_in_jail(instance, f"cd {directory}; mkdir objects refs; touch HEAD")
    assert [path.name for path in repository.rglob("*.lever-disarmed")] == ["HEAD.lever-disarmed"]
