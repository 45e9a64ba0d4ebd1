"""Peer identity: tickets, keys and certificates."""
