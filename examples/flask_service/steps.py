"""The editor's tool. An event in the session's log stands in for the notice board."""

import tellask


@tellask.tool(needs_approval=True)
def publish(ctx: tellask.Context, notice: str) -> str:
    """Show a notice to all customers."""
    ctx.emit({"published": notice})
    return f"Published: {notice}"
