"""Transports that carry JSON-RPC messages to an MCP server, and mask credentials in its responses."""
