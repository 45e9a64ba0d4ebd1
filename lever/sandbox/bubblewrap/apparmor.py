"""The remedy where AppArmor forbids unprivileged user namespaces, as Ubuntu does from 23.10."""

from pathlib import Path

RESTRICTION_SYSCTL = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
_PROFILE_PATH = "/etc/apparmor.d/lever-bwrap"


def describe_apparmor_fix(bubblewrap_path: str) -> str | None:
    """Return the commands that install a profile for bubblewrap, or None if the restriction is off."""
    try:
        if RESTRICTION_SYSCTL.read_text().strip() == "0":
            return None
    except OSError:
        return None
    # One line for each command, so that they can be pasted however the output is indented.
    profile = f"abi <abi/4.0>, profile lever-bwrap {Path(bubblewrap_path).resolve()} flags=(unconfined) {{ userns, }}"
    return (
        "AppArmor forbids user namespaces here. This profile lets bubblewrap create them, for every user:\n"
        f"echo '{profile}' | sudo tee {_PROFILE_PATH}\n"
        f"sudo apparmor_parser -r {_PROFILE_PATH}"
    )
