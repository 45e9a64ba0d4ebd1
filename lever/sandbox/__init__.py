"""Child processes and their isolation: jails for agents and sandboxes for tools."""
