"""The audit trail: writing, querying and retention."""
