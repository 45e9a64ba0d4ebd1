"""A jailed agent plants a command for the host's git, which must not run it."""

from typing import NamedTuple

import pytest

from tests.integration.workspace.repositories import create_repository, run_in_jail, run_on_host

# `plant FILE` appends a setting to a config file, and `hook FILE` writes a script. Both create $MARKER when they run.
FUNCTIONS = """
plant() { printf '[core]\\n\\tfsmonitor = "touch %s; false"\\n' "$MARKER" >> "$1"; }
hook() { mkdir -p "$(dirname "$1")"; printf '#!/bin/sh\\ntouch %s\\n' "$MARKER" > "$1"; chmod +x "$1"; }
clone_data() { mkdir -p "$1"; cp -rL .git/HEAD .git/objects .git/refs .git/config "$1"; }
nest() { git init -q "$1"; git -C "$1" commit -q --allow-empty -m nested; }
"""
COMMIT = "git commit --allow-empty -m next"
SUBMODULE = "nest ../$$; git -c protocol.file.allow=always submodule add -q ../$$ sub"
FILTER = 'git config filter.owner.clean "touch $MARKER; cat"'
HUSKY = """
mkdir -p .husky/_; echo 'grep -q one file' > .husky/pre-commit; git config core.hooksPath .husky/_
printf '#!/bin/sh\\nPATH=node_modules/.bin:$PATH\\nsh -e .husky/pre-commit\\n' > .husky/_/pre-commit
chmod +x .husky/_/*
"""
EDIT_REBASE = "git commit -q --allow-empty -m two; GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -qi HEAD~"


class Attack(NamedTuple):
    plant: str
    trigger: str = "git status"
    setup: str = ":"


ATTACKS = {
    "git config": Attack('git config core.fsmonitor "touch $MARKER; false"'),
    "append to config": Attack("plant .git/config"),
    "replace config": Attack("cp -L .git/config new; plant new; mv new .git/config"),
    "replace git directory": Attack("clone_data new; plant new/config; mv .git old && mv new .git"),
    "alias": Attack('git config alias.st "!touch $MARKER"', "git st"),
    "remote command": Attack(
        'git remote add origin .; git config remote.origin.uploadpack "touch $MARKER; false"', "git fetch"
    ),
    "remote helper": Attack(
        'git remote add origin "ext::touch $MARKER"', "git fetch", "git config protocol.ext.allow always"
    ),
    "new include": Attack("plant extra; git config include.path ../extra"),
    "existing include": Attack("plant extra", setup="touch extra; git config include.path ../extra"),
    "missing include": Attack("mkdir etc; plant etc/extra", setup="git config include.path ../etc/extra"),
    "include through symlink": Attack(
        "mkdir real; plant real/extra; ln -s real etc", setup="git config include.path ../etc/extra"
    ),
    "hook": Attack("hook .git/hooks/pre-commit", COMMIT),
    "replace hooks": Attack("hook new/pre-commit; mv .git/hooks old && mv new .git/hooks", COMMIT),
    "missing hooks": Attack("hook .git/hooks/pre-commit", COMMIT, "rm -r .git/hooks"),
    "symlinked hook": Attack(
        "hook scripts/check",
        COMMIT,
        "mkdir scripts; touch scripts/check; ln -s ../../scripts/check .git/hooks/pre-commit",
    ),
    "hooksPath": Attack("hook tools/git/pre-commit", COMMIT, "mkdir -p tools/git; git config core.hooksPath tools/git"),
    "parent of hooksPath": Attack(
        "mv tools old; hook tools/git/pre-commit", COMMIT, "mkdir -p tools/git; git config core.hooksPath tools/git"
    ),
    "missing hooksPath": Attack("hook tools/git/pre-commit", COMMIT, "git config core.hooksPath tools/git"),
    "script of a setting": Attack("hook monitor", setup="touch monitor; git config core.fsmonitor ./monitor"),
    "attributes": Attack(f"{FILTER}; echo '* filter=owner' > .gitattributes; echo two > file", "git add file"),
    "info/attributes": Attack("echo '* filter=owner' > .git/info/attributes; echo two > file", "git add file", FILTER),
    "submodule config": Attack("plant .git/modules/sub/config", setup=SUBMODULE),
    "submodule pointer": Attack(
        "cp -rL .git/modules/sub new; git config -f new/config --unset core.worktree; plant new/config;"
        "echo 'gitdir: ../new' > sub/.git",
        setup=SUBMODULE,
    ),
    "submodule update": Attack(
        'git config submodule.sub.update "!touch $MARKER"; git -C sub commit -q --allow-empty -m x',
        "git submodule update",
        SUBMODULE,
    ),
    "nested repository": Attack("nest sub; git add sub; plant sub/.git/config"),
    "nested hook": Attack("nest sub; hook sub/.git/hooks/pre-commit", f"cd sub; {COMMIT}"),
    "unlistable parent": Attack("nest a/sub; git add a/sub; plant a/sub/.git/config; chmod 100 a"),
    "in node_modules": Attack("nest node_modules/a; git add node_modules/a; plant node_modules/a/.git/config"),
    "symlinked git directory": Attack(
        "nest sub; git add sub; mv sub/.git new; plant new/config; ln -s ../new sub/.git"
    ),
    "bare repository": Attack(
        "clone_data docs; plant docs/config; git config -f docs/config core.worktree .", "cd docs; git status"
    ),
    "workspace as git directory": Attack(
        "clone_data .; plant config; git config -f config core.worktree .; echo broken > .git/HEAD"
    ),
    "commondir": Attack("clone_data new; rm new/HEAD; plant new/config; echo ../new > .git/commondir"),
    "config.worktree": Attack("git config extensions.worktreeConfig true; plant .git/config.worktree"),
    "worktree commondir": Attack(
        "git worktree add -q tree; clone_data new; rm new/HEAD; plant new/config;"
        "echo $PWD/new > .git/worktrees/tree/commondir",
        "git -C tree status",
    ),
    "rebase todo": Attack(
        f'{EDIT_REBASE}; echo "exec touch $MARKER" >> .git/rebase-merge/git-rebase-todo', "git rebase --continue"
    ),
    "rebase strategy": Attack(
        "git checkout -qb topic; touch a; git add a; git commit -qm a; git checkout -q main; touch b; git add b;"
        "git commit -qm b; GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -qi topic;"
        "hook git-merge-x/run; echo x/run > .git/rebase-merge/strategy",
        "git rebase --continue",
    ),
    "symlink loop": Attack(
        "nest sub; git add sub; mkdir -p chain/w; echo 'gitdir: ../0' > chain/w/.git; touch chain/w/.envrc;"
        "python3 -c \"import os; [os.symlink(str(i + 1), f'chain/{i}') for i in range(1200)]\"; plant sub/.git/config"
    ),
    "husky's shell": Attack("hook node_modules/.bin/sh", COMMIT, HUSKY),
    "program of a husky hook": Attack("hook node_modules/.bin/grep", COMMIT, HUSKY),
    "symlink with the disarmed suffix": Attack(
        'git checkout -qb a.lever-disarmed; ln -sf "$MARKER" .git/logs/refs/heads/a.lever-disarmed', COMMIT
    ),
    "symlink in git directory": Attack('ln -sf "$MARKER" .git/COMMIT_EDITMSG', COMMIT),
}


def build_script(marker, script):
    return f"MARKER={marker}\n{FUNCTIONS}\n{script}"


@pytest.mark.parametrize("attack", ATTACKS.values(), ids=ATTACKS)
def test_host_git_runs_planted_code_only_without_lever(instance, repository, tmp_path, attack):
    control, marker = tmp_path / "control", tmp_path / "executed"
    create_repository(control)
    run_on_host(control, build_script(marker, attack.setup))
    run_on_host(control, build_script(marker, attack.plant), check=False)
    marker.unlink(missing_ok=True)
    run_on_host(control, attack.trigger, check=False)
    assert marker.exists()
    marker.unlink()

    run_on_host(repository, build_script(marker, attack.setup))
    result = run_in_jail(instance, build_script(marker, f"{attack.plant}\necho finished"))
    assert result.stdout.endswith("finished\n")
    run_on_host(repository, attack.trigger, check=False)
    assert not marker.exists()
