"""The agent's tools. `ctx.deps` holds one shop's orders, so no prompt can lead them to another's."""

import tellask


@tellask.tool(idempotent=True)
def list_orders(ctx: tellask.Context) -> dict[str, str]:
    """Give the status of each order, by its number."""
    return ctx.deps


@tellask.tool(idempotent=True, needs_approval=True)
def cancel_order(ctx: tellask.Context, order: str) -> str:
    """Cancel the order with this number."""
    if order not in ctx.deps:
        raise LookupError(f"there is no order {order}")
    ctx.deps[order] = "cancelled"
    return f"Cancelled {order}."
