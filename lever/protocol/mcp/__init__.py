"""MCP messages, versions and headers."""
