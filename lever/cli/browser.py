"""Opens the owner's browser."""

import html
import os
import sys
import threading
import webbrowser
from pathlib import Path

from lever.common.files import write_atomic
from lever.common.limits.cli import BROWSER_TIMEOUT_SECONDS


def has_display() -> bool:
    """Return whether a graphical browser is available. Otherwise `webbrowser` would start a text browser in this
    terminal.
    """
    if os.environ.get("BROWSER"):
        return True
    if sys.platform == "darwin":
        return "SSH_CONNECTION" not in os.environ
    return bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def open_via_redirect_file(url: str, redirect_path: Path) -> None:
    """Open `url` through a private redirect file, because every user of a machine can read a command line."""
    write_atomic(
        redirect_path, f'<!doctype html><meta http-equiv="refresh" content="0;url={html.escape(url)}">\n'.encode()
    )
    browser_thread = threading.Thread(target=webbrowser.open, args=(redirect_path.absolute().as_uri(),), daemon=True)
    browser_thread.start()
    browser_thread.join(BROWSER_TIMEOUT_SECONDS)  # some browsers return only when they are closed
