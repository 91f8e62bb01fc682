import tellask

SALES = {"north": 120, "south": 80, "west": 45}

current_region = ""


def total_of(region: str) -> int:
    return SALES[region]


async def racy_invoice(ctx: tellask.Context, region: str) -> str:
    global current_region
    current_region = region
    total = await ctx.step(total_of, region)
    # Meanwhile a sibling may have put its own region there.
    return f"{current_region} owes {total}"


async def invoice(ctx: tellask.Context, region: str) -> str:
    total = await ctx.step(total_of, region)
    return f"{region} owes {total}"
