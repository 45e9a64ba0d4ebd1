"""Snapshots of an agent's directory before and after a run, for `lever diff` and `lever undo`.

lever reads and writes the directory itself, by descriptor and without following a symlink. Git only stores and compares
blobs, in a bare repository in the state directory, so nothing in the workspace configures it. The modules that the
recorder process imports use only the standard library.
"""
