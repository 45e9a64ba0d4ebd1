"""Recorded calls and their replay cursors."""
