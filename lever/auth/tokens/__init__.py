"""Token claims, and how tokens are minted, signed and verified."""
