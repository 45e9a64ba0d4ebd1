"""Resolves the credentials of tools and LLM providers."""
