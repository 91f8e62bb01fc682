import asyncio
import random
from dataclasses import dataclass

import tellask

CASH, SHARES, FIRST_PRICE = 10_000, 10, 100


@dataclass
class Market:
    traders: int = 1000
    ticks: int = 50


@dataclass
class Tick:
    number: int
    price: int
    bought: int
    """The trader's fill from the last tick: 1, 0 or -1."""
    paid: int


async def trade(ctx: tellask.Context, tick: Tick) -> dict[str, int]:
    """Settle the last fill, and buy below the trader's own idea of the value, or sell above it."""
    account = ctx.state.get("account", {"cash": CASH, "shares": SHARES})
    account = {"cash": account["cash"] - tick.bought * tick.paid, "shares": account["shares"] + tick.bought}
    await ctx.set("account", account)
    value = random.Random(f"{ctx.key} {tick.number // 5}").gauss(FIRST_PRICE + tick.number, 10)
    order = int(value > tick.price and account["cash"] >= tick.price) - int(
        value < tick.price and account["shares"] > 0
    )
    return {"order": order, **account}


async def exchange(ctx: tellask.Context, market: Market) -> dict[str, int]:
    keys = [f"{ctx.run}-{n}" for n in range(market.traders)]
    price, paid, fills, trades = FIRST_PRICE, 0, dict[str, int](), 0
    for number in range(market.ticks + 1):  # The last tick only settles.
        asks = (ctx.ask("trader", Tick(number, price, fills.get(key, 0), paid), key=key) for key in keys)
        answers = dict(zip(keys, await asyncio.gather(*asks), strict=True))
        if number == market.ticks:
            break
        buyers, sellers = ([key for key in keys if answers[key]["order"] == side] for side in (1, -1))
        matched = min(len(buyers), len(sellers))
        fills = dict.fromkeys(buyers[:matched], 1) | dict.fromkeys(sellers[:matched], -1)
        await ctx.emit({"tick": number, "price": price, "trades": matched})
        paid, trades = price, trades + matched
        price = max(1, price + round(10 * (len(buyers) - len(sellers)) / market.traders))
    totals = {what: sum(answer[what] for answer in answers.values()) for what in ("cash", "shares")}
    return {"price": price, "trades": trades, **totals}
