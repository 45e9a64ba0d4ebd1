"""Every limit that lever enforces, one module for each area. A name ends in its unit."""

KIB = 1024
MIB = 1024 * KIB
