"""The agents that the serving tests serve. A gate is a FIFO, so that a test can open it from another process."""

import asyncio
import os
from pathlib import Path

import tellask
from tellask.testing import ScriptedModel, call


def pass_gate(name):
    with open(name) as fifo:
        return fifo.read()


async def work(ctx, plan):
    """Does each step of the plan, and gives what came of them."""
    results = []
    for verb, value in plan:
        if verb == "emit":
            for start in range(0, value, 500):
                await asyncio.gather(*(ctx.emit("x" * 500) for _ in range(start, min(value, start + 500))))
        elif verb == "gate":
            results.append(await ctx.step(pass_gate, value))
        elif verb == "hang":
            await asyncio.Event().wait()
        elif verb == "receive":
            results.append((await ctx.receive()).data)
        elif verb == "die":
            await ctx.step(os._exit, 9)
        elif verb == "wait for file":
            while not Path(value).exists():
                await asyncio.sleep(0.01)
        elif verb == "raise":
            await ctx.step(leak)
        elif verb == "deps":
            results.append(ctx.deps)
    return results


def leak():
    raise OSError(f"{os.environ.get('SHOP_API_KEY')} was refused by postgres://shop:hunter2@db/shop")


@tellask.tool(needs_approval=True)
def pay(ctx, amount: int) -> str:
    """Pay."""
    return f"paid {amount} from {ctx.deps}"


WORK = tellask.Topology(name="work", agents={"main": tellask.Function(run=work)})
SHOP = tellask.Topology(name="shop", agents={"clerk": tellask.LLM(tools=[pay])})
CLERK = ScriptedModel(
    lambda request: last.text if (last := request.messages[-1]).role == "tool" else call("pay", amount=5)
)
