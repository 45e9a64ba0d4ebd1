"""The outbound side: clients of MCP servers and LLM providers, their processes and their credentials."""
