"""Replaces credentials, in any common encoding, with a placeholder."""
