"""The code that runs inside a jail. The host trusts nothing that it sends."""
