"""The lifecycle of every upstream: start, monitor, restart, drain and stop."""
