import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lever.common.errors import LeverError
from lever.store.secrets import SecretStore
from lever.store.state_paths import StatePaths


@pytest.fixture
def state_paths(tmp_path):
    return StatePaths(tmp_path / "state")


def test_a_secret_is_kept_encrypted_and_private(state_paths):
    secrets = SecretStore(state_paths)
    assert (secrets.get("a"), secrets.list_names(), secrets.remove("a"), state_paths.state_directory.exists()) == (
        None,
        [],
        False,
        False,
    )
    secrets.set("a", "old")
    secrets.set("a", "hunter2-é")
    secrets.set("lever.oauth.a", "own")

    assert (SecretStore(state_paths).get("a"), secrets.get("lever.oauth.a"), secrets.list_names()) == (
        "hunter2-é",
        "own",
        ["a"],
    )
    for path in state_paths.state_directory.rglob("*"):
        assert not path.stat().st_mode & 0o077
        assert path.is_dir() or b"hunter2" not in path.read_bytes()
    assert secrets.remove("a") and secrets.get("a") is None


def test_first_writers_agree_on_one_key(state_paths):
    names, together = [f"s{number}" for number in range(8)], threading.Barrier(8)

    def write(name):
        together.wait()
        SecretStore(state_paths).set(name, name)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, names))
    assert [SecretStore(state_paths).get(name) for name in names] == names


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda own, other: other, "corrupt"),
        (lambda own, other: own[:-1], "corrupt"),
        (lambda own, other: b"", "corrupt"),
        (lambda own, other: own.replace(b" 1\n", b" 2\n", 1), "Upgrade lever"),
    ],
)
def test_a_changed_file_is_refused_and_can_be_replaced(state_paths, change, message):
    secrets, own, other = SecretStore(state_paths), state_paths.secrets / "a", state_paths.secrets / "b"
    secrets.set("a", "one")
    secrets.set("b", "two")
    own.write_bytes(change(own.read_bytes(), other.read_bytes()))
    with pytest.raises(LeverError, match=message):
        secrets.get("a")
    secrets.set("a", "new")
    assert (secrets.get("a"), secrets.get("b")) == ("new", "two")


def test_a_corrupt_key_is_never_replaced(state_paths):
    SecretStore(state_paths).set("a", "one")
    state_paths.secrets_key.write_bytes(b"short")
    with pytest.raises(LeverError, match="missing or corrupt"):
        SecretStore(state_paths).set("a", "two")
    assert state_paths.secrets_key.read_bytes() == b"short"


@pytest.mark.parametrize("name", ["", "../keys.json", "lever./../x", "A", "a\n", "a" * 65, "lever"])
def test_a_bad_name_is_refused(state_paths, name):
    with pytest.raises(LeverError, match="name"):
        SecretStore(state_paths).set(name, "value")
