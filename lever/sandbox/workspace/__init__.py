"""Protects the files that the owner's programs execute unasked, and hides secrets, in a sandbox's shared directories.

`protection.py` is the entry point. It records a baseline and mounts existing protected files read-only. A mount
cannot cover a path that does not exist yet, so a guard process (`guard.py`) disarms whatever the sandbox creates.
"""
