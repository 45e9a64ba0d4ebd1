"""Test harness shared by the tests and the benchmarks. Start with instance.py."""
