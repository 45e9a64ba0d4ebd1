"""The ops and definitions that each tool advertises."""
