"""lever's speed beside nginx, with every check and the audit on. Run it with `make bench`."""
