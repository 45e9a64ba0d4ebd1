import subprocess
import sys

import pytest

from lever.cli import commands


def test_help_lists_every_command(lever):
    listed = {line.split()[0] for line in lever("--help").out.partition("Commands:\n")[2].splitlines()}
    assert listed >= {"audit", "check", "demo", "doctor", "down", "explain", "init", "logs", "reload", "revoke"}
    assert listed >= {"serve", "status", "ticket", "up"}


def test_mistyped_command_gets_a_suggestion(lever):
    assert "Did you mean 'status'?" in lever("staus", status=2).err


@pytest.mark.parametrize(("module", "name"), [("two_words", "two-words"), ("lambda_", "lambda")])
def test_new_module_is_a_new_command(lever, tmp_path, monkeypatch, request, module, name):
    (tmp_path / f"{module}.py").write_text("import click\ncommand = click.Command(None, callback=lambda: print('ran'))")
    monkeypatch.setattr(commands, "__path__", [*commands.__path__, str(tmp_path)])
    request.addfinalizer(lambda: sys.modules.pop(f"{commands.__name__}.{module}"))
    assert lever(name).out == "ran\n"


def test_config_option_works_on_either_side_of_the_command(lever):
    lever("init", "shop")
    assert "lever init" in lever("check", status=1).err
    assert lever("--config", "shop/lever.yaml", "check").out == lever("check", "--config", "shop/lever.yaml").out


def test_status_imports_nothing_slow(lever):
    lever("init")
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "lever", "status"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "lever.net.admin_client" in imported
    assert not imported & {"yaml", "asyncio", "cryptography", "http.client", "ssl", "sqlite3", "mcp"}


def test_reader_that_leaves_causes_no_traceback(lever, spawn, tmp_path):
    lever("init")
    (tmp_path / ".lever-state/logs").mkdir(parents=True)
    (tmp_path / ".lever-state/logs/db.log").write_text("a line\n" * 100_000)
    logs = spawn("logs", "db", "-n", 100_000)
    assert logs.stdout.readline() == "a line\n"
    logs.stdout.close()
    assert (logs.wait(), logs.stderr.read()) == (1, "")
