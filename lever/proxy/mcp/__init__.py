"""The MCP endpoints that agents call."""
