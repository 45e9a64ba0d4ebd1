"""Starts, logs and terminates child processes, so that none outlives the broker."""
