"""However a function waits for its steps, ten times as many take ten times the work. Work is counted, never timed."""

import asyncio
import sys

import pytest
from support import completed, topology

import tellask


async def nothing():
    pass


async def awaiting(future):
    await future


async def gather(ctx, size):
    await asyncio.gather(*(ctx.step(nothing) for _ in range(size)))


async def as_completed(ctx, size):
    for each in asyncio.as_completed([ctx.step(nothing) for _ in range(size)]):
        await each


async def task_group(ctx, size):
    async with asyncio.TaskGroup() as group:
        for _ in range(size):
            group.create_task(awaiting(ctx.step(nothing)))


async def wait_for_all(ctx, size):
    await ctx.wait([ctx.step(nothing) for _ in range(size)], count=size)


async def wait_in_a_window(ctx, size):
    """Each `ctx.wait` gives back all that it was given, so only a loop over a bounded number can be linear."""
    pending = []
    for _ in range(size):
        pending.append(ctx.step(nothing))
        if len(pending) == 10:
            _, pending = await ctx.wait(pending, timeout=3600)


async def cancel_all(ctx, size):
    for future in [ctx.step(nothing) for _ in range(size)]:
        future.cancel()


def lines_run(shape, size):
    """For the live run and a cold replay of it."""
    store, lines = tellask.open_store("memory"), 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    async def main(ctx, size):
        await shape(ctx, size)
        await ctx.receive()

    async def run_and_replay():
        async with tellask.System(store) as system:
            await system.start(topology(main=main), size, session="s").result()
        async with tellask.System(store) as system:
            run = system.attach(topology(main=main), "s")
            await run.send("go")
            completed(await run.result())

    before = sys.gettrace()
    sys.settrace(count)
    try:
        asyncio.run(run_and_replay())
    finally:
        sys.settrace(before)
    return lines


SHAPES = [gather, as_completed, task_group, wait_for_all, wait_in_a_window, cancel_all]


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_ten_times_the_steps_take_about_ten_times_the_work(shape):
    _, fixed, small, large = (lines_run(shape, size) for size in (20, 20, 120, 1020))
    assert large - fixed < 12 * (small - fixed)
