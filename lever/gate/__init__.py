"""The single enforcement point: authorizes, audits and forwards every request."""
