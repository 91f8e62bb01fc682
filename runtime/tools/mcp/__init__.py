"""The tools of MCP servers. Nothing imports the SDK until a connection opens and imports `client`."""
