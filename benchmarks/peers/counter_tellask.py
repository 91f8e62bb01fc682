"""The handler of tellask's counter, embedded and served."""

from tellask import Context


async def add(ctx: Context, amount: int) -> int:
    count = ctx.state.get("count", 0) + amount
    await ctx.set("count", count)
    return count
