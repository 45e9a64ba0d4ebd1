import json

from lever.config import load_config


def test_the_sandbox_shows_the_programs_of_an_inline_script(tmp_path):
    program, module, notes = (tmp_path / name for name in ("server", "main.js", "notes.txt"))
    for path in (program, module, notes):
        path.touch()
    program.chmod(0o755)
    tool = {"name": "a", "command": ["sh", "-c", f"A=1 {program} {module} && echo {notes}"]}
    (tmp_path / "lever.yaml").write_text(json.dumps({"name": "shop", "broker": {"tools": [tool]}}))

    shown = load_config(tmp_path / "lever.yaml").tools["a"].sandbox.code

    assert {program, module, notes}.intersection(shown) == {program, module}
