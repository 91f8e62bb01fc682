"""A host of many entities that each have a pending timer, and one entity with a long history.

    .venv/bin/python benchmarks/idle_entities.py [--entities 1000000] [--messages 100000]

Each part runs in a new process, on one SQLite file. It reads a process's memory from /proc, and so needs Linux.
"""

import argparse
import asyncio
import multiprocessing
import tempfile
import time
from pathlib import Path

import tellask

IDLE_SECONDS = 10
WINDOW = 1000


async def count(ctx: tellask.Context, message: object) -> int:
    await ctx.set("n", n := ctx.state.get("n", 0) + 1)
    return n


COUNTERS = tellask.Topology(agents={"counter": tellask.Entity(agent="count"), "count": tellask.Function(run=count)})


def peak_mb() -> float:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


async def fill(system: tellask.System, entities: int) -> None:
    began = time.perf_counter()
    for first in range(0, entities, WINDOW):
        keys = range(first, min(first + WINDOW, entities))
        await asyncio.gather(*(system.entity(COUNTERS, "counter", key).tell(after=86400 + key) for key in keys))
    print(f"{entities:,} timers set: {entities / (time.perf_counter() - began):,.0f} a second, {peak_mb():.0f} MB")


async def stay_idle(system: tellask.System, entities: int) -> None:
    await system.host(COUNTERS)
    await system.idle()
    began = time.process_time()
    await asyncio.sleep(IDLE_SECONDS)
    share = (time.process_time() - began) / IDLE_SECONDS
    print(f"idle host of {entities:,}: {share:.1%} of a core, {peak_mb():.0f} MB")


async def grow(system: tellask.System, messages: int) -> None:
    ref, size = system.entity(COUNTERS, "counter", "busy"), min(WINDOW, messages // 10)
    for first in range(0, messages, size):
        began = time.process_time()
        await asyncio.gather(*(ref.ask() for _ in range(size)))
        if first in (0, messages - size):
            each = (time.process_time() - began) / size
            print(f"messages {first + 1:,} to {first + size:,}: {each * 1e6:,.0f} µs of CPU each, {peak_mb():.0f} MB")


def run_part(part, store: Path, size: int) -> None:
    async def main() -> None:
        async with tellask.System(store) as system:
            await part(system, size)

    asyncio.run(main())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--entities", type=int, default=1_000_000)
    parser.add_argument("--messages", type=int, default=100_000)
    options = parser.parse_args()
    parts = [(stay_idle, 0), (fill, options.entities), (stay_idle, options.entities), (grow, options.messages)]
    # The system's temporary folder is often in memory, where a sync costs nothing.
    Path(".bench").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=".bench") as folder:
        for part, size in parts:
            process = multiprocessing.get_context("spawn").Process(
                target=run_part, args=(part, Path(folder, "store.db"), size)
            )
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
