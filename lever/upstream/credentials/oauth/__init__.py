"""OAuth for hosted MCP servers. `login_flow` and `sdk_adapter` import the `mcp` library, so import them only when they
are used.
"""
