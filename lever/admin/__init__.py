"""The owner's API, on a private Unix socket."""
