"""A server made with the SDK, which speaks the newest protocol over streamable HTTP."""

import contextlib
import socket
import threading

import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer

LARGE_PNG = b"\x89PNG" + bytes(1_500_000)


@contextlib.contextmanager
def serving():
    server = MCPServer("sdk", log_level="WARNING")

    @server.tool()
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    @server.tool()
    async def photo(ctx: Context) -> Image:
        """Take a photo."""
        await ctx.report_progress(0)
        return Image(data=LARGE_PNG, format="png")

    @server.tool()
    async def grow(ctx: Context) -> str:
        """Add a tool."""
        server.add_tool(add, name="plus")
        await ctx.notify_tools_changed()
        return "grown"

    with socket.create_server(("127.0.0.1", 0)) as listener:
        config = uvicorn.Config(server.streamable_http_app(), log_config=None, timeout_graceful_shutdown=5)
        web = uvicorn.Server(config)
        thread = threading.Thread(target=web.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            web.should_exit = True
            thread.join()
