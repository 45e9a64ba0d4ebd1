"""Installs, lists and removes plugins."""
