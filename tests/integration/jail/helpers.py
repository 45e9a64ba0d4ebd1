"""Instances whose `lever` can be started in the background, and by another user."""

import contextlib
import os
import pwd
import re
import select
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from tests.support.instance import SCRIPTS_DIRECTORY, Instance, make_probe_config
from tests.support.programs import require_program

PROMPT = "owner> "
ECHO_COMMAND = """lever-agent call probe echo '{"text": "hello"}'"""


def make_team_config(**keys):
    grants = [{"tool": "probe", "op": "echo"}]
    workers = [{"name": "a", "dir": "team/a", "obtain": grants}, {"name": "b"}]
    return {"tools": [make_probe_config(**keys)], "manager": {"obtain": grants}, "workers": workers}


class JailInstance(Instance):
    def __init__(self, root, scripts=SCRIPTS_DIRECTORY, user=None, **config):
        require_program("bwrap")
        super().__init__(root, **config)
        self.tree = root / "workspace"
        self.program = scripts / "lever"
        self.env = {"HOME": str(self.home), "PATH": "/usr/bin:/bin", "TERM": "xterm", "OWNERS": "private"}
        self.user = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []} if user else {}

    def start(self, *args, env=(), **options):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = streams | self.user | {"cwd": self.root, "env": self.env | dict(env), "text": True} | options
        return subprocess.Popen([self.program, *map(str, args)], **options)

    def run_lever(self, *args, check=True, input=None, **options):
        with self.start(*args, **options) as process:
            stdout, stderr = process.communicate(input, timeout=60)
        assert "Traceback" not in (stderr or ""), stderr
        assert not check or process.returncode == 0, f"{args} exited {process.returncode}:\n{stdout}{stderr}"
        return subprocess.CompletedProcess(args, process.returncode, stdout, stderr)

    def run_shell(self, agent, script, **options):
        return self.run_lever("run", agent, "--", "sh", "-c", script, **options)

    @contextlib.contextmanager
    def running(self, agent, script):
        """A run that has printed its first line."""
        with self.start("run", agent, "--", "sh", "-c", script) as process:
            try:
                process.first = process.stdout.readline()
                assert process.first, process.stderr.read()
                yield process
            finally:
                process.kill()


@contextlib.contextmanager
def create_instance_as_nobody(config):
    """Root's Python may lie in its home, so `nobody` gets the system's, with the same packages."""
    user = pwd.getpwnam("nobody")
    with tempfile.TemporaryDirectory(prefix="lever-") as scratch:
        root, venv = Path(scratch, "instance"), Path(scratch, "venv")
        version = "python{}.{}".format(*sys.version_info)
        python = shutil.which(version, path="/usr/bin:/usr/local/bin") or sys.executable
        subprocess.run([python, "-m", "venv", "--without-pip", venv], check=True)
        packages = venv / "lib" / version / "site-packages"
        packages.rmdir()
        packages.symlink_to(sysconfig.get_path("purelib"))
        for name in ("lever", "lever-agent"):
            script = Path(shutil.copy(SCRIPTS_DIRECTORY / name, venv / "bin"))
            script.write_text(f"#!{venv}/bin/python\n{script.read_text()}")
        config["tools"][0]["command"][0] = str(venv / "bin/python")
        with contextlib.closing(JailInstance(root, venv / "bin", user, **config)) as instance:
            for path in (scratch, root, *root.rglob("*")):
                os.chown(path, user.pw_uid, user.pw_gid)
            try:
                instance.run_lever("--version")
            except (OSError, AssertionError):
                pytest.skip(f"an ordinary user cannot read a {version} and this checkout")
            yield instance


class Shell:
    def __init__(self, master, slave, run):
        self.master, self.slave, self.run, self.unread = master, slave, run, ""

    def type(self, keys):
        os.write(self.master, keys.encode())

    def expect(self, pattern):
        """Everything up to the end of the match."""
        while not (matches := re.search(pattern, self.unread)):
            assert select.select([self.master], [], [], 20)[0], self.unread
            self.unread += os.read(self.master, 4096).decode()
        observed, self.unread = self.unread[: matches.end()], self.unread[matches.end() :]
        return observed
