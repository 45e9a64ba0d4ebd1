"""MCP clients and transports for tools, behind one interface. This package makes no authorization decisions."""
