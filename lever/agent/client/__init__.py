"""The agent's mTLS client of the broker, with its token cache."""
