"""Secrets that are missing, changed or printed, and a disk that is full."""

import contextlib
import errno
import json
import shutil
import subprocess

import pytest

from tests.support.fakes import get_server_identity, is_tool_working
from tests.support.waiting import is_process_alive, wait_until

KEY = "k3y-0f-the-first-kind"
ENV = {"env": {"FAKE_KEY": {"secret": "key"}}}
HEADERS = {"headers": {"Authorization": {"secret": "key"}}}
LOCAL_TOOLS = ["stdio-handshake", "stdio-stateless", "served-handshake"]
REMOTE_TOOLS = ["url-stateless", "url-sse"]


@pytest.fixture(scope="module")
def instance_with_keys(shared_fakes):
    fakes = shared_fakes
    for name in LOCAL_TOOLS:
        fakes.add(name, ENV)
    for name in REMOTE_TOOLS:
        fakes.add(name, HEADERS, key=KEY)
    fakes.add("stdio-handshake-fails", ENV, start="exit")
    fakes.add("stdio-handshake-later", {"env": {"FAKE_KEY": {"secret": "later"}}})
    fakes.write()
    fakes.run_lever("secret", "set", "key", input=KEY)
    return fakes.up()


@pytest.mark.parametrize("tool", LOCAL_TOOLS + REMOTE_TOOLS)
def test_a_key_is_masked_in_results_errors_lists_and_logs(instance_with_keys, tool):
    manager = instance_with_keys.manager
    replies = [
        manager.call_with_token(tool, "leak"),
        manager.call_with_token(tool, "leak", {"fail": True}),
        manager.rpc(tool, "tools/list"),
    ]
    for reply, retained in zip(replies, (b"sk-merely-looks-like-a-key", b"bad key", b"uses"), strict=True):
        assert retained in reply.body
        assert KEY.encode() not in reply.body
    wait_until(
        lambda: (
            "stdout has" in instance_with_keys.read_log(tool)
            and (tool in REMOTE_TOOLS or "stderr has" in instance_with_keys.read_log(tool))
        )
    )
    assert KEY not in instance_with_keys.read_log(tool)


def test_a_key_is_masked_in_status_and_is_nowhere_in_the_state(instance_with_keys, tmp_path):
    assert instance_with_keys.manager.call_with_token(
        "url-stateless", "mode", {"mode": "sick", "value": str(tmp_path / "well")}
    ).ok
    assert not instance_with_keys.manager.call_with_token("url-stateless", "echo").ok
    status = json.dumps(instance_with_keys.get_status())
    (tmp_path / "well").touch()
    assert "no licence for" in status
    assert "database is down, key" in status
    assert KEY not in status
    assert not [
        path for path in instance_with_keys.state.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()
    ]


def test_setting_a_secret_starts_or_restarts_the_tools_that_use_it(instance_with_keys):
    tool, other = "stdio-handshake-later", instance_with_keys.tool("stdio-handshake")["pid"]
    assert "lever secret set later" in instance_with_keys.run_lever("status", check=False).stdout
    assert instance_with_keys.manager.call_with_token(tool, "echo").reason == "unavailable"
    instance_with_keys.run_lever("secret", "set", "later", input="a-first-value")
    first = get_server_identity(instance_with_keys.manager, tool)["pid"]
    assert tool in instance_with_keys.run_lever("secret", "set", "later", "--yes", input="a-second-value").stdout
    assert get_server_identity(instance_with_keys.manager, tool)["pid"] != first
    wait_until(lambda: not is_process_alive(first))
    assert instance_with_keys.tool("stdio-handshake")["pid"] == other


@contextlib.contextmanager
def mount_small_disk(path):
    path.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m,mode=0700", "tmpfs", path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("this user can't mount a tmpfs")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def test_on_a_full_disk_nothing_runs_unaudited_and_service_resumes(fakes):
    tool, filler = "stdio-handshake", fakes.state / "filler"
    with mount_small_disk(fakes.state), contextlib.closing(fakes):
        manager = fakes.add(tool).up().manager
        token = manager.obtain_token(tool, "echo")
        with pytest.raises(OSError, check=lambda error: error.errno == errno.ENOSPC):
            filler.write_bytes(bytes(5 << 20))
        replies = [manager.call(tool, "echo", token=token) for _ in range(50)]
        assert "the disk may be full" in replies[-1].refusal["error"]
        assert len(fakes.recorded_requests(tool, "echo")) == sum(reply.ok for reply in replies)
        filler.unlink()
        assert is_tool_working(manager, tool)
        allowed = [row for row in fakes.read_audit_records() if row["action"] == "call" and row["outcome"] != "refused"]
        assert len(allowed) == len(fakes.recorded_requests(tool, "echo"))
