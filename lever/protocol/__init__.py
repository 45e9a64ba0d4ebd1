"""Message formats of JSON-RPC, MCP and server-sent events. This package does no I/O and reads no clock."""
