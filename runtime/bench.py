"""The fan-out benchmark: many agents, each waiting for the acknowledgment of each of its appends."""

import asyncio
import os
import sys
import time
from collections import Counter
from contextlib import nullcontext
from tempfile import TemporaryDirectory
from typing import Literal

from msgspec import Struct

from ..actors.agents.function.context import Context
from ..actors.log.events import Emitted
from ..topology.errors import TellaskError
from ..topology.specs import Function, Map
from ..topology.topology import Topology
from .system import System

EVENT_BYTES = 200
_PAGE = 10_000


class Measurement(Struct, frozen=True, kw_only=True):
    """One run's figures. `events` counts only emitted events, though `seconds` includes logging all the others."""

    store: str
    width: int
    steps: int
    latency: float
    events: int
    seconds: float
    events_per_second: float
    ack_p50_ms: float
    ack_p99_ms: float
    peak_memory_mb: float | None

    def __str__(self) -> str:
        memory = "not known on this platform" if self.peak_memory_mb is None else f"{self.peak_memory_mb:.0f} MB"
        return (
            f"{self.width:,} agents x {self.steps:,} steps on {self.store}: "
            f"{self.events:,} events in {self.seconds:.3f} s, all found in the log\n"
            f"throughput      {self.events_per_second:,.0f} events a second\n"
            f"acknowledgment  p50 {self.ack_p50_ms:.2f} ms, p99 {self.ack_p99_ms:.2f} ms\n"
            f"peak memory     {memory}"
        )


async def measure(width: int, steps: int, latency: float, store: Literal["memory", "sqlite"]) -> Measurement:
    waits: list[float] = []
    padding = "x" * EVENT_BYTES

    async def worker(ctx: Context, agent: int) -> None:
        for step in range(steps):
            if latency:
                await asyncio.sleep(latency)
            sent = time.perf_counter()
            await ctx.emit({"agent": agent, "step": step, "padding": padding})
            waits.append(time.perf_counter() - sent)

    agents = {"main": Map(agent="worker", max_concurrency=width, collect=False), "worker": Function(run=worker)}
    topology = Topology(name="bench", agents=agents)
    # Avoid the OS's temporary folder: it is often in memory, where fsync costs nothing.
    here = "." if os.access(".", os.W_OK) else None
    with TemporaryDirectory(prefix=".tellask-bench-", dir=here) if store == "sqlite" else nullcontext() as folder:
        async with System(os.path.join(folder, "bench.db") if folder else "memory") as system:
            began = time.perf_counter()
            result = await system.start(topology, list(range(width))).result()
            seconds = time.perf_counter() - began
            memory = peak_memory_mb()
            if result.status != "completed":
                raise TellaskError(f"the benchmark's run is {result.status}: {result.error}")
            await _check_log(system, result.session, width, steps)
    waits.sort()
    return Measurement(
        store=store,
        width=width,
        steps=steps,
        latency=latency,
        events=len(waits),
        seconds=seconds,
        events_per_second=len(waits) / seconds,
        ack_p50_ms=waits[len(waits) // 2] * 1000,
        ack_p99_ms=waits[len(waits) * 99 // 100] * 1000,
        peak_memory_mb=memory,
    )


def peak_memory_mb() -> float | None:
    """The process's largest resident set so far."""
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


async def _check_log(system: System, session: str, width: int, steps: int) -> None:
    """Check that the log has every step of every agent once and in order, and that its seqs have no gap."""
    seen: Counter[int] = Counter()
    seq = 0
    while page := await system.events(session, seq, _PAGE):
        for event in page:
            seq += 1
            in_order = event.seq == seq
            if isinstance(event, Emitted):
                data = event.data
                in_order &= data["step"] == seen[data["agent"]]
                seen[data["agent"]] += 1
            if not in_order:
                raise TellaskError(f"the benchmark's log is out of order at event {seq}")
    if seen != dict.fromkeys(range(width), steps):
        raise TellaskError(f"the benchmark's log has {seen.total():,} of its {width * steps:,} events")
