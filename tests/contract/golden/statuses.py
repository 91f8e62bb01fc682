"""The topology of `statuses1.db`, a golden store of format 1 that has a session in each status.

The first release wrote it, by running this file. It is never written again.
"""

import asyncio
import os
import sqlite3
import subprocess
import sys
from pathlib import Path

import tellask


async def job(ctx, text):
    first = await ctx.step(lambda: f"{text} by {ctx.deps or 'a later release'}")
    if ctx.deps == "crash":
        os._exit(9)
    if ctx.deps == "fail":
        raise ValueError("it fails once")
    if first.endswith("pause"):
        await ctx.emit("ready")
        await asyncio.sleep(1 if ctx.deps else 0)
        await ctx.emit("paused by now")
    if text == "wait":
        return first, (await ctx.receive()).data
    return first


JOB = tellask.Topology(name="job", agents={"main": tellask.Function(run=job)})


async def fill(path):
    async with tellask.System(path) as system:
        await system.publish("idle", "hello")
        await system.start(JOB, "go", session="completed", deps="finish").result()
        await system.start(JOB, "go", session="failed", deps="fail").result()
        await system.start(JOB, "wait", session="waiting", deps="wait").result()
        await system.start(JOB, "wait", session="cancelled", deps="cancel").result()
        await system.cancel("cancelled")
        run = system.start(JOB, "go", session="paused", deps="pause")
        async for event in run.events():
            if event.kind == "emitted":
                break
        await run.pause()
        await run.result()
        await system.start(JOB, "go", session="interrupted", deps="crash").result()


if __name__ == "__main__":
    if sys.argv[1] == "--fill":
        asyncio.run(fill(sys.argv[2]))
    else:
        subprocess.run([sys.executable, __file__, "--fill", sys.argv[1]])
        sqlite3.connect(sys.argv[1]).execute("VACUUM").connection.close()
        for leftover in Path(sys.argv[1]).parent.glob(Path(sys.argv[1]).name + "-*"):
            leftover.unlink()
