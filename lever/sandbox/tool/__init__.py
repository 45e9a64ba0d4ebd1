"""The sandbox of a third-party MCP server."""
