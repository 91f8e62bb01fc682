"""The topology whose runs are in the golden stores. Running this file writes the store of the current format.

A store that is committed here is never written again: it stands for what users have on their disks.
"""

import asyncio
import os
import sqlite3
import subprocess
import sys
from pathlib import Path

import tellask
from tellask.testing import ScriptedModel, call


@tellask.tool(needs_approval=lambda amount: amount > 100)
def refund(ctx, amount: int) -> str:
    """Refund an amount."""
    ctx.set("refunded", amount)
    return f"refunded {amount}"


async def price(ctx, item):
    cost = await ctx.step(lambda: len(item) * 10)
    await ctx.emit({"priced": item})
    if ctx.deps == "crash":
        os._exit(9)
    await ctx.tell("total", item)
    return cost


async def total(ctx, prices):
    ctx.set("first", (await ctx.receive()).data)
    return sum(prices)


def answer(request):
    last = request.messages[-1]
    return (
        f"{last.text}, message {len(request.messages)}"
        if last.role == "tool"
        else call("refund", amount=int(last.text))
    )


MODELS = {"default": ScriptedModel(answer)}
SHOP = tellask.Topology(
    name="shop",
    state={"refunded": tellask.StateKey(reduce="sum")},
    agents={
        "main": tellask.Sequence(steps=["each", "total", "clerk"]),
        "each": tellask.Map(agent="price", max_concurrency=1),
        "price": tellask.Function(run=price, tells=["total"]),
        "total": tellask.Function(run=total),
        "clerk": tellask.LLM(tools=[refund]),
    },
)


async def fill(path):
    async with tellask.System(path, MODELS) as system:
        await system.publish("finished", "hello")
        await system.start(SHOP, ["tea"], session="finished", request_id="first").result()
        await system.start(SHOP, ["milk", "jam"], session="finished").result()
        await system.start(SHOP, ["a very long name"], session="waiting").result()
        await system.start(SHOP, ["egg", "ham"], session="interrupted", deps="crash").result()


if __name__ == "__main__":
    if sys.argv[1] == "--fill":
        asyncio.run(fill(sys.argv[2]))
    else:
        subprocess.run([sys.executable, __file__, "--fill", sys.argv[1]])
        database = sqlite3.connect(sys.argv[1])
        database.execute("VACUUM")
        database.close()
        for leftover in Path(sys.argv[1]).parent.glob(Path(sys.argv[1]).name + "-*"):
            leftover.unlink()
