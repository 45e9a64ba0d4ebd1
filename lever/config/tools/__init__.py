"""Parses and validates the entries of `broker.tools`."""
