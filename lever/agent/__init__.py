"""The agent's side: enrolment, the gateway, and the `lever-agent` command."""
