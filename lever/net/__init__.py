"""Bounded HTTP and line-framed connections, independent of agents, tools and policy."""
