"""Adds, imports and removes the tools that lever manages in `lever.d/`."""
