"""The owner's part of a login, in this process or through the real command."""

import contextlib
import os
import subprocess

from lever.config import load_config
from lever.store.secrets import SecretStore
from lever.store.state_paths import StatePaths
from lever.upstream.credentials.oauth.login_flow import log_in
from tests.integration.oauth.hosted_server import approve_login
from tests.support.instance import SCRIPTS_DIRECTORY


def load_notes_tool(instance):
    instance.write()
    return load_config(instance.root / "lever.yaml").tools["notes"]


def open_secret_store(instance):
    return SecretStore(StatePaths(instance.state))


async def log_in_in_process(instance, client_secret=None):
    displayed = []

    async def wait(state):
        return approve_login(displayed[0])

    return await log_in(
        load_notes_tool(instance),
        open_secret_store(instance),
        client_secret=client_secret,
        origin="http://127.0.0.1:7777",
        show_url=displayed.append,
        wait_for_redirect=wait,
    )


@contextlib.contextmanager
def start_lever_login(instance, *flags, stdin=subprocess.PIPE, **env):
    """Yields the running command and the URL that it printed."""
    env |= {"PATH": os.environ["PATH"], "HOME": str(instance.home)}
    pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    argv = [SCRIPTS_DIRECTORY / "lever", "login", "notes", *flags]
    with subprocess.Popen(argv, cwd=instance.root, env=env, text=True, **pipes) as process:
        try:
            url = next((line.strip() for line in process.stdout if line.startswith("http")), None)
            assert url, process.stderr.read()
            yield process, url
        finally:
            process.kill()


def finish_login(process, pasted=""):
    """Paste, and wait for the command to end with its standard input still open."""
    if pasted:
        process.stdin.write(pasted)
        process.stdin.flush()
    return process.wait(30), process.stdout.read() + process.stderr.read()
