from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

import tellask

TIME_TO_PAY = timedelta(minutes=15)


@dataclass
class StockChange:
    change: int


@dataclass
class OrderCommand:
    do: Literal["place", "pay", "expire"]
    sku: str = ""
    count: int = 1


async def keep_stock(ctx: tellask.Context, message: StockChange) -> int:
    """One message is handled at a time, so the check and the write need no lock."""
    if ctx.state["left"] + message.change < 0:
        raise ValueError(f"only {ctx.state['left']} of {ctx.key} are left")
    await ctx.set("left", message.change)
    return ctx.state["left"]


async def serve_order(ctx: tellask.Context, command: OrderCommand) -> str:
    status = ctx.state.get("status", "new")
    match status, command.do:
        case "new", "place":
            status = await place(ctx, command)
        case "placed", "pay":
            await ctx.unschedule("order", "expiry")
            status = "paid"
        case "placed", "expire":
            items = ctx.state["items"]
            await ctx.tell("stock", StockChange(items["count"]), key=items["sku"])
            status = "expired"
    await ctx.set("status", status)
    return status


async def place(ctx: tellask.Context, command: OrderCommand) -> str:
    if command.count < 1:
        raise ValueError("an order is for one item or more")
    try:
        await ctx.ask("stock", StockChange(-command.count), key=command.sku)
    except tellask.CallError:
        return "sold out"
    await ctx.set("items", {"sku": command.sku, "count": command.count})
    await ctx.tell("order", OrderCommand("expire"), after=TIME_TO_PAY, name="expiry")
    return "placed"
