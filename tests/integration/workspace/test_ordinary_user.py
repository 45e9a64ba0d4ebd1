"""The protection needs no privilege."""

import os

import pytest

from tests.integration.jail.helpers import create_instance_as_nobody, make_team_config
from tests.integration.workspace.repositories import run_in_jail


@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests already run as an ordinary user")
def test_settings_are_merged_and_unlistable_files_are_disarmed():
    with create_instance_as_nobody(make_team_config()) as instance:
        run_in_jail(instance, "git init -q")
        script = """set -e
            git config user.name Agent; git config core.pager planted
            git init -q a/sub; git -C a/sub config core.pager planted; touch a/sub/.envrc; chmod 100 a/sub a
        """
        run_in_jail(instance, script)
        assert "Agent" in (instance.tree / ".git/config").read_text()
        assert not any("planted" in (instance.tree / path).read_text() for path in (".git/config", "a/sub/.git/config"))
        assert not (instance.tree / "a/sub/.envrc").exists()
