"""Runs tools on a machine other than the broker's. Their credentials and `allow` lists stay on that machine."""
