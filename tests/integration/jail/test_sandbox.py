import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from lever.common.errors import LeverError
from lever.common.files import write_atomic
from lever.sandbox.bubblewrap import (
    Mount,
    SandboxSpec,
    build_sandbox_command,
    find_install_paths,
    find_lever_install_paths,
)
from tests.support.programs import require_program


@pytest.fixture(autouse=True)
def _bubblewrap():
    require_program("bwrap")


def run_in_sandbox(sandbox_spec, *command):
    with build_sandbox_command(sandbox_spec, command) as (argv, fds):
        return subprocess.run(argv, pass_fds=fds, stdout=subprocess.PIPE, text=True).stdout


def test_the_environment_is_exact_and_not_in_argv():
    sandbox_spec = SandboxSpec([], {"KEY": "two\nlines"}, "/")
    with build_sandbox_command(sandbox_spec, ["true"]) as (argv, _):
        assert "lines" not in " ".join(argv)
    assert run_in_sandbox(sandbox_spec, "/usr/bin/env") == "KEY=two\nlines\nPWD=/\n"
    with pytest.raises(LeverError, match="NUL"):
        run_in_sandbox(SandboxSpec([], {"KEY": "a\0--share-net"}, "/"), "true")


def test_a_hidden_directory_under_a_system_directory_shows_only_what_is_mounted():
    displayed = next(path for path in Path("/usr/share").iterdir() if not path.is_symlink())
    sandbox_spec = SandboxSpec([Mount(displayed, str(displayed))], {}, "/", [Path("/usr/share")])
    assert run_in_sandbox(sandbox_spec, "/bin/ls", "/usr/share") == f"{displayed.name}\n"


def test_a_hidden_file_stays_hidden_when_it_is_replaced_or_made(tmp_path):
    for name in ("key", "plain"):
        (tmp_path / name).write_text("old")
    sandbox_spec = SandboxSpec([Mount(tmp_path, "/data")], {}, "/data", [tmp_path / "key", tmp_path / "later"])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        build_sandbox_command(sandbox_spec, ["/bin/sh", "-c", "ls; read go; cat *"]) as (argv, fds),
        subprocess.Popen(argv, pass_fds=fds, **pipes) as process,
    ):
        assert process.stdout.readline() == "plain\n"
        for name in ("key", "later"):
            write_atomic(tmp_path / name, b"new")
        assert process.communicate("\n")[0] == "old"


def test_a_hidden_file_in_a_writable_mount_is_covered(tmp_path):
    (tmp_path / "key").write_text("private")
    sandbox_spec = SandboxSpec([Mount(tmp_path, "/data", writable=True)], {}, "/data", [tmp_path / "key"])
    assert run_in_sandbox(sandbox_spec, "/bin/sh", "-c", "echo mine > own; cat key own 2>/dev/null") == "mine\n"


def test_an_environment_made_in_a_project_comes_without_the_project(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    (tmp_path / "lever.yaml").write_text("private")
    python = tmp_path / "bin/python"
    sandbox_spec = SandboxSpec([Mount(path, str(path)) for path in find_install_paths(python)], {}, tmp_path)
    output = run_in_sandbox(
        sandbox_spec, str(python), "-c", "import os, sys; print(sys.prefix, os.path.exists('lever.yaml'))"
    )
    assert output == f"{tmp_path} False\n"


def test_a_loop_of_links_needs_nothing(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    assert find_install_paths(tmp_path / "loop") == []


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the call's number is that of x86-64")
def test_keyrings_and_vsock_are_refused():
    code = """if True:
        import ctypes, socket
        libc = ctypes.CDLL(None, use_errno=True)
        print(libc.syscall(250, 0, -1, 0), ctypes.get_errno())  # keyctl: the id of this thread's own keyring
        print(libc.socket(socket.AF_VSOCK, socket.SOCK_STREAM, 0), ctypes.get_errno())
        print(socket.socket().fileno() > 0)
    """
    sandbox_spec = SandboxSpec([Mount(path, str(path)) for path in find_lever_install_paths()], {}, "/")
    assert run_in_sandbox(sandbox_spec, sys.executable, "-c", code).splitlines() == [f"-1 {errno.ENOSYS}"] * 2 + [
        "True"
    ]


def test_no_file_can_be_made_setuid_or_setgid(tmp_path):
    code = """if True:
        import os
        plain = os.open("plain", os.O_CREAT, 0o600)
        for mode in (0o4755, 0o2755, 0o755):
            for attempt in (
                lambda: os.chmod("plain", mode),
                lambda: os.chmod("plain", mode, dir_fd=os.open(".", 0)),
                lambda: os.fchmod(plain, mode),
                lambda: os.open("opened", os.O_CREAT, mode),
                lambda: os.open(".", os.O_TMPFILE | os.O_WRONLY, mode),
                lambda: os.mknod("made", mode),
            ):
                try:
                    attempt()
                    print(oct(mode))
                except PermissionError:
                    pass
    """
    mounts = [Mount(tmp_path, "/data", writable=True), *(Mount(path, str(path)) for path in find_lever_install_paths())]
    assert run_in_sandbox(SandboxSpec(mounts, {}, "/data"), sys.executable, "-c", code).split() == ["0o755"] * 6


@pytest.mark.skipif(os.getuid() != 0, reason="only root owns the devices")
def test_roots_devices_work_and_are_mounted_read_only():
    code = """if True:
        import os
        devices = [0, *(f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom", "tty"))]
        print(all(os.statvfs(each).f_flag & os.ST_RDONLY for each in devices), open("/dev/null", "w").write("a"))
        os.openpty()
    """
    sandbox_spec = SandboxSpec([Mount(path, str(path)) for path in find_lever_install_paths()], {}, "/")
    with build_sandbox_command(sandbox_spec, [sys.executable, "-c", code]) as (argv, fds):
        assert subprocess.check_output(argv, pass_fds=fds, stdin=subprocess.DEVNULL) == b"True 1\n"
