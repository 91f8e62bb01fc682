"""Restate's counter, as the ASGI app that its server calls."""

import restate

counter = restate.VirtualObject("counter")


@counter.handler()
async def add(ctx: restate.ObjectContext, amount: int) -> int:
    count = (await ctx.get("count") or 0) + amount
    ctx.set("count", count)
    return count


@counter.handler(kind="shared")
async def read(ctx: restate.ObjectSharedContext) -> int:
    return await ctx.get("count")


app = restate.app([counter])
