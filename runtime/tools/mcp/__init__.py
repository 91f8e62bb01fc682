"""The tools of MCP servers. Only `link` and `content` import the SDK, and only a connection imports those."""
