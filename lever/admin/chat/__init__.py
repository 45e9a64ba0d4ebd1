"""The owner's conversations with agents that run in their jails."""
