"""The confirmation before a config takes effect that would end active runs."""

from lever.cli.confirmation import require_confirmation
from lever.cli.instance import Instance
from lever.common.errors import LeverError
from lever.store.run_history import RunHistory
from lever.store.running_jails import JailRegistry


def confirm_ending_runs(instance: Instance, *, yes: bool) -> None:
    """Return if the config on disk ends no run, or the owner accepts that it does.

    Raises:
        LeverError: The owner declined, or standard input is not a terminal.
    """
    if not (records := RunHistory(instance.state_paths).list_records(active_only=True)):
        return
    from lever.config import load_config  # slow to import, and seldom needed

    try:
        reasons = JailRegistry(instance.state_paths).list_outdated(load_config(instance.config_path))
    except LeverError:
        return  # the broker reports the error, and applies nothing
    consequences = [
        f"run {record.id} of {record.agent} ({record.command}), because {reasons[record.id]}"
        for record in records
        if record.id in reasons
    ]
    require_confirmation("A jail's mounts are fixed when it starts, so the edited config ends:", consequences, yes=yes)
