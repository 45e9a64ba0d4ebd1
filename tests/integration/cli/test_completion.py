import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import require_program


@pytest.fixture
def get_completions(lever, monkeypatch):
    lever("init", "shop")

    def complete(line):
        monkeypatch.setenv("_LEVER_COMPLETE", "bash_complete")
        monkeypatch.setenv("COMP_WORDS", line)
        monkeypatch.setenv("COMP_CWORD", str(line.count(" ")))
        result = lever()
        assert not result.err
        return [item.partition(",")[2] for item in result.out.split()]

    return complete


def test_names_come_from_the_config_that_the_line_names(get_completions):
    assert get_completions("lever --config shop run ") == ["analyst", "manager"]
    assert get_completions("lever explain --config shop manager ") == ["db"]
    assert get_completions("lever --config shop audit --agent m") == ["manager"]


def test_missing_or_invalid_config_gives_no_completions_or_errors(get_completions, tmp_path):
    assert get_completions("lever run ") == []
    (tmp_path / "lever.yaml").write_text("name: [")
    assert get_completions("lever run ") == []


def test_bash_completes_the_agents_program_without_reading_input():
    script = """
        eval "$(_LEVER_AGENT_COMPLETE=bash_source lever-agent)"
        COMP_WORDS=(lever-agent call db read - --re) COMP_CWORD=5
        _lever_agent_completion lever-agent
        echo "${COMPREPLY[@]}"
        cat
    """
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    result = subprocess.run(
        [require_program("bash"), "-c", script], input="typed", env=env, capture_output=True, text=True
    )
    assert (result.stdout, result.stderr) == ("--replay\ntyped", "")
