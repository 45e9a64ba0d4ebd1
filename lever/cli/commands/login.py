"""`lever login`."""

import asyncio
import contextlib
import os
import threading
import webbrowser

import click

from lever.cli.browser import has_display
from lever.cli.completion import complete_tool_names
from lever.cli.credential_refresh import apply_or_revert
from lever.cli.instance import Instance
from lever.cli.options import pass_instance_or_host
from lever.cli.output import print_line, print_stderr
from lever.common.errors import LeverError
from lever.common.limits.oauth import LOGIN_TIMEOUT_SECONDS, MAX_LOGIN_TIMEOUT_SECONDS, MAX_REDIRECT_BYTES
from lever.config import load_tools
from lever.config.schema import ToolConfig
from lever.config.yaml_nodes import format_suggestion
from lever.store.secrets import SecretStore
from lever.upstream.credentials.oauth.callback_server import CallbackReceiver, listen_for_callback
from lever.upstream.credentials.oauth.token_store import (
    OAuthLogin,
    format_login_hint,
    get_login_deployment,
    get_secret_name,
)
from lever.upstream.credentials.resolver import CredentialResolver

_WRONG_REDIRECT_MESSAGE = "that is not the address that this login sent the browser to"


@click.command()
@click.argument("name", metavar="TOOL", shell_complete=complete_tool_names)
@click.option("--no-browser", is_flag=True, help="Only print the URL, to be opened on another machine.")
@click.option(
    "--timeout",
    type=click.IntRange(1, MAX_LOGIN_TIMEOUT_SECONDS),
    default=LOGIN_TIMEOUT_SECONDS,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for approval.",
)
@pass_instance_or_host
def command(instance: Instance, name: str, no_browser: bool, timeout: int) -> None:
    """Log in to a hosted server with OAuth, with the broker up or down.

    With no browser here, open the URL on any machine, then paste the address that the browser ends on.
    """
    tool = _find_login_deployment(instance, name)
    credentials = CredentialResolver(SecretStore(instance.state_paths))
    previous_ciphertext = credentials.secret_store.read_ciphertext(secret_name := get_secret_name(name))
    login = asyncio.run(_run_login(tool, credentials, not no_browser and has_display(), timeout))
    apply_or_revert(instance, secret_name, previous_ciphertext, f"Logged in to {name}.")
    if login.expires_at and not login.refresh_token:
        print_stderr("The server gave no refresh token, so you will have to log in again when this token expires.")


def _find_login_deployment(instance: Instance, name: str) -> ToolConfig:
    tools = load_tools(instance.config_path)
    if name not in tools:
        raise LeverError(f"there is no tool {name!r}", format_suggestion(name, tools, "tools"))
    return get_login_deployment(tools[name])


async def _run_login(
    tool: ToolConfig, credentials: CredentialResolver, open_browser: bool, timeout_seconds: int
) -> OAuthLogin:
    from lever.upstream.credentials.oauth.login_flow import (
        log_in,  # slow to import, and `lever --help` imports every command
    )

    def show_url(url: str) -> None:
        print_line(f"To log in to {tool.name}, open:")
        print_line(url)
        print_line(
            "If the browser is on another machine, it ends on a page that does not load. Paste its address here."
        )
        # Both threads may block indefinitely, which must not prevent the command from exiting.
        threading.Thread(
            target=_read_pasted_urls, args=(asyncio.get_running_loop(), receiver, tool), daemon=True
        ).start()
        if open_browser:
            threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()

    secret = credentials.read_setting(tool.oauth.client_secret) if tool.oauth.client_secret else None
    async with listen_for_callback(tool.oauth.port) as receiver:
        return await log_in(
            tool,
            credentials.secret_store,
            client_secret=secret,
            origin=receiver.origin,
            show_url=show_url,
            wait_for_redirect=receiver.wait_for_redirect,
            timeout_seconds=timeout_seconds,
        )


def _read_pasted_urls(loop: asyncio.AbstractEventLoop, receiver: CallbackReceiver, tool: ToolConfig) -> None:
    def submit_url(line: str) -> None:
        if not line or receiver.submit_url(line):
            return
        if os.isatty(0):
            print_stderr(f"lever: {_WRONG_REDIRECT_MESSAGE}. Paste all of it, from http:// on.")
        else:
            receiver.fail(LeverError(_WRONG_REDIRECT_MESSAGE, format_login_hint(tool.name)))

    # Unbuffered, since Python cannot exit while a thread holds the lock of a buffered stream. RuntimeError: the loop
    # has closed.
    with contextlib.suppress(OSError, RuntimeError), open(0, "rb", buffering=0, closefd=False) as stdin:
        while line := stdin.readline(MAX_REDIRECT_BYTES):
            loop.call_soon_threadsafe(submit_url, line.decode("utf-8-sig", "replace").strip().strip("\"'<>"))
