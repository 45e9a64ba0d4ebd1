"""Git in a jail has the owner's identity, and the repository of a linked worktree or a submodule."""

import shutil

from tests.integration.workspace.repositories import create_repository, run_in_jail, run_on_host


def test_owners_identity_and_ignore_patterns_apply_but_credentials_do_not(instance, repository, tmp_path):
    (tmp_path / ".gitconfig").write_text(f"""
        [user]
        name = Owner
        email = home@example.com
        [includeIf "gitdir:{repository}/"]
        path = work
        [includeIf "gitdir:/other/"]
        path = other
        [http]
        extraHeader = secret
        [core]
        excludesFile = ~/ignore
    """)
    run_on_host(tmp_path, "for name in work other; do git config -f $name user.email $name@example.com; done")
    (tmp_path / "ignore").write_text("*.log\n")
    script = "touch a a.log; git add -A; git commit -qm a; git show --name-only --format='%an %ae'; git config -l"
    output = instance.run_shell("manager", script, env={"HOME": str(tmp_path)}).stdout
    assert output.startswith("Owner work@example.com\n\na\n")
    assert "secret" not in output and "a.log" not in output


def test_linked_worktree_commits_reach_the_protected_main_repository(instance, repository, tmp_path):
    main = tmp_path / "main"
    create_repository(main)
    shutil.rmtree(repository)
    run_on_host(main, f"git worktree add -q {repository} -b task; git worktree add -q ../other")
    script = f"""
        git commit -q --allow-empty -m agent; git config core.pager planted; git worktree prune
        touch {main}/.git/hooks/pre-commit || cat {main}/file || echo refused
    """
    assert run_in_jail(instance, script).stdout == "refused\n"
    assert run_on_host(main, "git config core.pager || git log -1 --format=%s task") == "agent\n"
    assert run_on_host(tmp_path / "other", "git status --short --branch") == "## other\n"


def test_submodule_as_the_workspace_has_its_repository(instance, repository, tmp_path):
    run_on_host(repository, f"mv .git {tmp_path}/sub; echo 'gitdir: {tmp_path}/sub' > .git")
    run_on_host(repository, f"git config core.worktree {repository}")
    run_in_jail(instance, "git commit -q --allow-empty -m agent")
    assert run_on_host(repository, "git log -1 --format=%s") == "agent\n"


def test_repository_that_does_not_name_the_workspace_is_not_mounted(instance, repository, tmp_path):
    create_repository(tmp_path / "main")
    run_on_host(tmp_path / "main", "git worktree add -q ../other")
    run_on_host(repository, f"rm -rf .git; cp {tmp_path}/other/.git .git")
    run_in_jail(instance, f"test ! -e {tmp_path}/main/.git")
