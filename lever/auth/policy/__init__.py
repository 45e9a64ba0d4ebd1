"""Grants, tokens and the decision on each call. Nothing here does I/O or reads a clock."""
