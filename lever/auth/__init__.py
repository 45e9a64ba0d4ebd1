"""The access model: policy, tokens and certificates."""
