import io
import json
import os
import pty
import socket
import sys
import threading

import pytest

from lever.common.files import shorten_socket_path
from lever.store.secrets import SecretStore
from lever.store.state_paths import StatePaths

CONFIG = "name: shop\nbroker: {tools: [{name: t, command: [cat], env: {A: {secret: key}, B: {file: b.txt}}}]}"


@pytest.fixture
def secrets(tmp_path):
    (tmp_path / "lever.yaml").write_text(CONFIG)
    return SecretStore(StatePaths(tmp_path / ".lever-state"))


@pytest.fixture
def run_secret_set(lever, monkeypatch):
    def run(data, *args, **options):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        return lever("secret", "set", *args, **options)

    return run


def test_list_shows_a_referenced_secret_that_is_not_set(lever, secrets):
    assert lever("secret", "list").out.split()[3:] == ["key", "not", "set", "t"]


def test_set_strips_the_line_ending(run_secret_set, secrets):
    assert run_secret_set(b"hunter22\r\n", "key").err == ""
    assert secrets.get("key") == "hunter22"


def test_list_masks_values_and_omits_oauth_tokens(lever, secrets):
    secrets.set("lever.oauth.t", "own")
    secrets.set("key", "hunter22")
    listed = json.loads(lever("secret", "list", "--json").out)
    assert listed == {"secrets": [{"name": "key", "value": "****", "tools": ["t"]}]}


def test_remove_suggests_a_similar_name(lever, secrets):
    secrets.set("key", "hunter22")
    assert "Did you mean `key`?" in lever("secret", "remove", "kye", status=1).err


def test_remove_refuses_a_reserved_name(lever, secrets):
    secrets.set("lever.oauth.t", "own")
    assert "reserved" in lever("secret", "remove", "lever.oauth.t", status=1).err


def test_remove_warns_about_tools_that_reference_the_secret(lever, secrets):
    secrets.set("lever.oauth.t", "own")
    secrets.set("key", "hunter22")
    assert "still names it for: t" in lever("secret", "remove", "key", "--yes").err
    assert secrets.list_names() == []


def test_overwriting_a_secret_needs_confirmation(run_secret_set, secrets):
    secrets.set("key", "first-value")
    run_secret_set(b"first-value", "key")
    assert "the secret key, used by t" in run_secret_set(b"second-value", "key", status=1).err
    assert secrets.get("key") == "first-value"
    run_secret_set(b"second-value", "key", "--yes")
    assert secrets.get("key") == "second-value"


def test_removing_a_secret_needs_confirmation(lever, secrets):
    secrets.set("key", "first-value")
    assert "the secret key, used by t" in lever("secret", "remove", "key", status=1).err
    assert secrets.get("key") == "first-value"


def test_logout_needs_confirmation(lever, secrets):
    secrets.set("lever.oauth.t", "tokens")
    assert "the OAuth tokens of t" in lever("logout", "t", status=1).err
    assert secrets.get("lever.oauth.t") == "tokens"


@pytest.mark.parametrize("arguments", [("secret", "set", "key"), ("secret", "remove", "key"), ("logout", "t")])
def test_change_that_the_broker_does_not_confirm_is_reverted(lever, secrets, monkeypatch, arguments):
    secrets.set("key", "first-value")
    secrets.set("lever.oauth.t", "tokens")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"second-value")))
    with socket.socket(socket.AF_UNIX) as listener, shorten_socket_path(secrets.state_paths.admin_socket) as address:
        listener.bind(address)
        listener.listen()
        thread = threading.Thread(target=lambda: [listener.accept()[0].close() for _ in range(2)], daemon=True)
        thread.start()
        result = lever(*arguments, "--yes", status=1)
        thread.join()
    assert (result.out, "reverted" in result.err) == ("", True)
    assert (secrets.get("key"), secrets.get("lever.oauth.t")) == ("first-value", "tokens")


@pytest.mark.parametrize(
    ("data", "args", "status", "message"),
    [
        (b"\n", ["key"], 1, "is empty"),
        (b"hunter22", ["key", "hunter22"], 2, "standard input"),
        (b"hunter22", ["key", "--value=hunter22"], 2, "standard input"),
        (b"hunter22", ["key=hunter22"], 1, "invalid secret name"),
        (b"hunter22", ["lever.oauth.t"], 1, "reserved"),
    ],
)
def test_bad_input_changes_nothing_and_is_not_repeated(run_secret_set, secrets, data, args, status, message):
    secrets.set("key", "as it was")
    output = run_secret_set(data, *args, status=status).err
    assert message in output and "hunter22" not in output
    assert secrets.get("key") == "as it was"


def test_a_short_secret_is_stored_with_a_warning_even_if_the_config_is_broken(lever, run_secret_set, secrets, tmp_path):
    (tmp_path / "lever.yaml").write_text("[")
    assert "will not be masked" in run_secret_set(b"1234", "pin").err
    assert lever("secret", "list").out.split()[3:] == ["pin", "****", "-"]


def test_a_terminal_does_not_show_what_is_typed(spawn, secrets):
    master_fd, slave_fd = pty.openpty()
    with open(master_fd, "r+b", buffering=0) as terminal, open(slave_fd, "wb", buffering=0) as slave_file:
        process = spawn("secret", "set", "key", stdin=slave_file, start_new_session=True)
        while process.stderr.read(1) not in (":", ""):
            pass
        terminal.write(b"hunter22\n")
        assert process.wait() == 0
        os.write(slave_fd, b"end")
        assert terminal.read(100) == b"end"
    assert secrets.get("key") == "hunter22"


def test_check_and_doctor_name_each_missing_credential(lever, secrets, tmp_path):
    first, second = json.loads(lever("check", "--json").out)["warnings"]
    assert "lever secret set key" in first and "b.txt cannot be read" in second
    assert "lever secret set key" in lever("doctor", status=1).out

    secrets.set("key", "hunter22")
    (tmp_path / "b.txt").write_text("other")

    assert json.loads(lever("check", "--json").out)["warnings"] == []
