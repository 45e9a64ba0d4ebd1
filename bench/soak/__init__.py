"""Mixed load under faults, and a checker that stands outside the broker."""
