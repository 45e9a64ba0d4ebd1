"""Renders admin responses for the terminal."""
