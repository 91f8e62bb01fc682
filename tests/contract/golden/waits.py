"""Functions that wait in each of asyncio's ways, and whose logs from release 0.1.0 are in waits-0.1.0.jsonl.

Running this file with that release writes the logs. Each function's output is what it saw before its last message.
"""

import asyncio
import sys

import tellask


async def after(seconds, value):
    await asyncio.sleep(seconds)
    return value


async def sleeper(ctx, input):
    return await ctx.step(after, *input)


def slow_and_fast(ctx):
    return [ctx.step(after, 0.4, "slow"), ctx.call("sleeper", [0.1, "fast"])]


async def race(ctx):
    done, _ = await asyncio.wait(map(asyncio.ensure_future, slow_and_fast(ctx)), return_when=asyncio.FIRST_COMPLETED)
    return [task.result() for task in done]


async def as_completed(ctx):
    results = []
    for each in asyncio.as_completed(slow_and_fast(ctx)):
        results.append([name := await each, await ctx.call("sleeper", [0, name.upper()])])
    return results


async def gather(ctx):
    return await asyncio.gather(*slow_and_fast(ctx))


async def task_group(ctx):
    async def note(future):
        results.append(await future)

    results = []
    async with asyncio.TaskGroup() as group:
        for future in slow_and_fast(ctx):
            group.create_task(note(future))
    return results


async def limited(future, seconds):
    try:
        return await asyncio.wait_for(future, seconds)
    except TimeoutError:
        return "too late"


async def in_time(ctx):
    return await limited(ctx.step(after, 0.1, "in time"), 30)


async def timed_out(ctx):
    return await limited(ctx.step(after, 0.4, "in time"), 0.1)


async def timed_out_unseen(ctx):
    """The step ends after its timeout, but before the function's next effect."""
    step, other = ctx.step(after, 0.3, "in time"), ctx.step(after, 0.5, None)
    answer = await limited(step, 0.1)
    await other
    return answer


async def dead_heat(ctx):
    """Both steps end in one commit."""
    racers = [asyncio.ensure_future(ctx.step(after, 0, name)) for name in "ab"]
    done, _ = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
    return len(done)


CLEAR = (race, as_completed, gather, task_group, in_time, timed_out)
AMBIGUOUS = (timed_out_unseen, dead_heat)


async def main(ctx, name):
    seen = await globals()[name](ctx)
    await ctx.emit(seen)
    await ctx.receive()
    return seen


WAITS = tellask.Topology(
    name="waits",
    root="main",
    agents={"main": tellask.Function(run=main, calls=["sleeper"]), "sleeper": tellask.Function(run=sleeper)},
)

if __name__ == "__main__":
    store = tellask.open_store("memory")
    with tellask.System(store) as system:
        for name in (function.__name__ for function in (*CLEAR, *AMBIGUOUS)):
            assert system.start(WAITS, name, session=name).result().get().status == "waiting"
    with open(sys.argv[1], "wb") as file:
        for function in (*CLEAR, *AMBIGUOUS):
            file.writelines(line + b"\n" for line in store.read(function.__name__, 0, 100))
