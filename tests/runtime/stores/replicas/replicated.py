"""The agent that real server processes run."""

import asyncio
import os


async def work(ctx, plan):
    """Takes `steps` steps, and then as many messages as the plan has `messages`. Gives who ran each step."""
    workers = []
    for step in range(plan.get("steps", 0)):
        workers.append(await ctx.step(os.getpid))
        await ctx.emit(step)
        # The test opens this gate by making the file.
        while step == plan.get("hold_at") and not os.path.exists("go"):
            await asyncio.sleep(0.05)
    return {"workers": workers, "heard": [(await ctx.receive(60)).data for _ in range(plan.get("messages", 0))]}
