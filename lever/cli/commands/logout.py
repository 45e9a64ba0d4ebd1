"""`lever logout`."""

import click

from lever.cli.completion import complete_tool_names
from lever.cli.confirmation import require_confirmation, yes_option
from lever.cli.credential_refresh import apply_or_revert
from lever.cli.instance import Instance
from lever.cli.options import pass_instance_or_host
from lever.cli.output import print_line
from lever.config.yaml_nodes import is_valid_name
from lever.store.secrets import SecretStore
from lever.upstream.credentials.oauth.token_store import delete_login, get_secret_name


@click.command()
@click.argument("name", metavar="TOOL", shell_complete=complete_tool_names)
@yes_option
@pass_instance_or_host
def command(instance: Instance, name: str, yes: bool) -> None:
    """Delete a tool's OAuth tokens from this host, even if the tool has left the config.

    To withdraw the approval too, use the service's own settings.
    """
    secrets, secret_name = SecretStore(instance.state_paths), get_secret_name(name)
    if not is_valid_name(name) or secrets.read_ciphertext(secret_name) is None:
        print_line(f"There is no login for {name}.")
        return
    require_confirmation("This deletes:", [f"the OAuth tokens of {name}"], yes=yes)
    previous_ciphertext = secrets.read_ciphertext(secret_name)  # the broker may have refreshed them during the prompt
    delete_login(secrets, name)
    apply_or_revert(instance, secret_name, previous_ciphertext, f"Logged out of {name}.")
