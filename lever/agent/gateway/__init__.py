"""The gateway: a local MCP endpoint that holds the agent's key and attaches its tokens."""
