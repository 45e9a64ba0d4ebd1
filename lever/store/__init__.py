"""An instance's persistent state: keys, agents, delegations and the audit log."""
