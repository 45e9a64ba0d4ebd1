"""Starts a command in an agent's jail from Python; see docs/jail.md."""

from lever.sandbox.jail.launch import start

__all__ = ["start"]
