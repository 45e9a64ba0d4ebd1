import contextlib
import fcntl
import os
import signal
import subprocess
import termios

import pytest

from tests.integration.jail.helpers import PROMPT, JailInstance, Shell, make_team_config
from tests.support.programs import require_program


@pytest.fixture(scope="module")
def jails(tmp_path_factory):
    with contextlib.closing(JailInstance(tmp_path_factory.mktemp("instance"), **make_team_config())) as instance:
        yield instance.up()


def prepare_shell_process():
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    # A script that starts pytest with `&` makes it ignore SIGINT. The shell and its jobs would inherit that.
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.fixture
def shell(jails):
    master, slave = os.openpty()
    termios.tcsetwinsize(master, (30, 100))
    with subprocess.Popen(
        [require_program("dash"), "-i"],  # unlike bash, it does not restore the terminal by itself
        cwd=jails.root,
        env=jails.env | {"PS1": PROMPT},
        stdin=slave,
        stdout=slave,
        stderr=slave,
        start_new_session=True,
        preexec_fn=prepare_shell_process,
    ) as process:
        shell = Shell(master, slave, f"{jails.program} run manager --")
        try:
            shell.expect(PROMPT)
            yield shell
        finally:
            os.close(master)
            os.close(slave)
            process.kill()
