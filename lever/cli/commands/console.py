"""`lever console`."""

import click

from lever.cli import background
from lever.cli.browser import has_display, open_via_redirect_file
from lever.cli.instance import Instance
from lever.cli.options import json_option, pass_instance
from lever.cli.output import print_json, print_line, print_stderr
from lever.protocol.admin.console import CREATE_CONSOLE_LINK, ConsoleLinkRequest


@click.command()
@click.option("--viewer", is_flag=True, help="Make a link that can look and not change.")
@click.option("--no-open", is_flag=True, help="Only print the link.")
@json_option
@pass_instance
def command(instance: Instance, viewer: bool, no_open: bool, as_json: bool) -> None:
    """Open the console in a browser, starting the broker if it is down.

    The link works once, within five minutes. With --json, no browser is opened.
    """
    if (link := instance.send_if_running(CREATE_CONSOLE_LINK, ConsoleLinkRequest(viewer=viewer))) is None:
        background.start_and_wait(instance)
        link = instance.send_request(CREATE_CONSOLE_LINK, ConsoleLinkRequest(viewer=viewer))
    if as_json:
        print_json(link)
        return
    print_line(link["url"])
    if no_open:
        return
    if has_display():
        print_stderr("Opening the console. If no page appears, open this link; it works once.")
        open_via_redirect_file(link["url"], instance.state_paths.state_directory / "console.html")
    else:
        ssh_command = f"ssh -L {link['port']}:127.0.0.1:{link['port']} HOST"
        print_stderr(f"Open this link; it works once. From another machine, first run `{ssh_command}`.")
