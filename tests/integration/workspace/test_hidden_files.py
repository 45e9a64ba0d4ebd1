"""What a jail does not see, and the `jail` keys that adjust it."""

import contextlib

import pytest

from tests.integration.jail.helpers import JailInstance
from tests.integration.workspace.repositories import run_in_jail, run_on_host


def test_untracked_dotenv_files_are_hidden_and_named(instance, repository):
    script = "echo sample > .env.example; git add .; mkdir app; echo secret | tee .env app/.env.local"
    run_on_host(repository, script)
    result = run_in_jail(instance, "mv app moved; cat .env .env.example */.env.local; git add -A; git ls-files")
    assert result.stdout.split() == ["sample", ".env.example", "file"]
    assert "hidden from the agent: .env, app/.env.local." in result.stderr


@pytest.mark.parametrize("version", [2, 4])
def test_adding_a_hidden_file_to_the_index_does_not_reveal_it(instance, repository, version):
    run_on_host(repository, "echo secret > .env; echo sample | tee .env.a .env.b; git add .env.*")
    run_in_jail(instance, f"git add -f .env; git update-index --index-version {version}")
    assert run_in_jail(instance, "cat .env .env.b").stdout == "sample\n"


def test_jail_keys_adjust_what_is_mounted(tmp_path):
    output_directory, parent = tmp_path / "output", tmp_path / "parent"
    jail = {
        "hide": ["*.pem", "private/"],
        "show": [".env.test"],
        "unprotect": [".vscode"],
        "read": [str(parent)],
        "write": [str(output_directory)],
        "env": {"STAGE": "test"},
    }
    run_on_host(tmp_path, "mkdir -p output parent/.ssh parent/other/.lever-state instance/workspace/private")
    run_on_host(parent, "echo secret | tee .ssh/id other/.lever-state/keys.json .netrc; echo notes > other/notes")
    with contextlib.closing(
        JailInstance(tmp_path / "instance", tools=[], manager={"jail": jail}, workers=[])
    ) as instance:
        run_on_host(instance.tree, "echo secret | tee .env key.pem private/a; echo shown > .env.test")
        script = f"""
            grep -rh . . {parent}; echo $STAGE
            mkdir .vscode; touch .vscode/tasks.json {output_directory}/result {output_directory}/.envrc
        """
        result = instance.up().run_shell("manager", script, env={"HOME": str(parent)})
    assert result.stdout.split() == ["shown", "notes", "test"]
    assert (instance.tree / ".vscode/tasks.json").exists()
    assert sorted(path.name for path in output_directory.iterdir()) == [".envrc.lever-disarmed", "result"]


def test_target_stays_hidden_after_its_symlink_is_removed(instance, repository):
    run_on_host(repository, "echo secret > variables; ln -s variables .env")
    run_in_jail(instance, "rm .env")
    assert run_in_jail(instance, "cat variables").stdout == ""


def test_hidden_file_is_ignored_without_an_info_directory(instance, repository):
    run_on_host(repository, "rm -r .git/info; echo secret > .env")
    assert run_in_jail(instance, "git add -A; git ls-files").stdout == "file\n"


def test_template_is_shown_once_it_is_tracked(instance, repository):
    run_on_host(repository, "echo one > .env.example")
    assert run_in_jail(instance, "cat .env.example").stdout == ""
    run_on_host(repository, "git add .; git commit -qm template; echo two >> .env.example")
    assert run_in_jail(instance, "cat .env.example").stdout == "one\ntwo\n"


def test_split_index_is_read(instance, repository):
    run_on_host(repository, "echo sample > .env.ci; echo secret > .env; git add .; git update-index --split-index")
    run_on_host(repository, "git rm -q --cached .env")
    assert run_in_jail(instance, "cat .env .env.ci").stdout == "sample\n"
