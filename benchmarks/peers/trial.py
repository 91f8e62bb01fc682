"""One measurement, in a process of its own: `trial.py SYSTEM WORK SCALE WINDOW URL` prints it as JSON.

The work is done in rounds, on fresh stores under the working directory, until their clocked time fills the window.
"""

import asyncio
import gc
import importlib
import json
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from meters import CommitCounter, Sample, memory_mb, servers_cpu
from work import ANSWER, PADDING, WORKERS, WORKS, Work

MODULES = {"first": "tellask", **dict.fromkeys(WORKERS, "served")}
"""The systems that share another's module."""

Record = list[tuple[Hashable, int | str]]
"""What a system found in its store, in order: each agent's steps, the entries of its conversation, or an
entity's answers and then its count."""


class Trial:
    """What a system's module is given. The clock and all that an agent does between appends are the same for all."""

    def __init__(self, system: str, work: Work, path: Path, url: str, sample: Sample, window_seconds: float) -> None:
        self.system = system
        self.work = work
        self.path = str(path)
        self.url = url
        self.commits = CommitCounter(path)
        self._sample = sample
        self._window_seconds = window_seconds
        self._rounds = self._made = self._arrived = 0
        self._all_live = asyncio.Event()
        self._deadline = 0.0

    @property
    def window_is_full(self) -> bool:
        return self._sample.seconds >= self._window_seconds

    @contextmanager
    def clock(self) -> Iterator[None]:
        """Adds one round to the sample."""
        sample = self._sample
        if not self._rounds:
            # Otherwise a full collection that the imports or the last check have made due could fall inside the clock.
            gc.collect()
        commits, servers, cpu = self.commits.read(), servers_cpu(), time.process_time()
        began = time.perf_counter()
        self._deadline = began + self.work.busy_seconds
        busy = asyncio.create_task(_compute(self._deadline)) if self.work.busy_seconds else None
        yield
        sample.seconds += time.perf_counter() - began
        sample.cpu_seconds += time.process_time() - cpu
        for pid, used in servers_cpu().items():
            sample.servers_cpu_seconds[pid] = sample.servers_cpu_seconds.get(pid, 0) + used - servers.get(pid, 0)
        sample.commits += self.commits.read() - commits
        if not sample.rounds:
            # Later, the peak could be that of reading a store back.
            sample.peak_mb = memory_mb(peak=True)
        sample.rounds += 1
        self._rounds += 1
        if busy:
            busy.cancel()

    def goes_on(self, step: int) -> bool:
        if self.work.busy_seconds and step and time.perf_counter() > self._deadline:
            return False
        return step < self.work.steps

    async def event(self, agent: int, step: int) -> dict:
        if self.work.together:
            self._arrived += 1
            if self._arrived == self.work.agents:
                self._all_live.set()
            await self._all_live.wait()
        if self.work.pause_seconds:
            await asyncio.sleep(self.work.pause_seconds)
        self._made += 1
        return {"agent": agent, "step": step, "padding": PADDING}

    def check(self, record: Record) -> int:
        """Gives the number of events, turns or asks, if the store has each of them once and in order."""
        work = self.work
        steps = self._made if work.busy_seconds else work.steps
        agents = work.agents * self._rounds
        expected = [*range(1, steps + 1), steps] if work.counts else list(range(steps))
        if work.shape == "turns":
            expected = ["call", "result"] * (steps - 1) + ["answer"]
        found = defaultdict(list)
        for agent, item in record:
            found[agent].append(item)
        whole = sum(items == expected for items in found.values())
        if not whole == len(found) == agents:
            sample = next((items[:12] for items in found.values() if items != expected), None)
            raise SystemExit(f"the store has a whole record for {whole} of {agents} agents; one has {sample}")
        return agents * steps


def steps_in(events: Iterable[dict]) -> Record:
    return [(event["agent"], event["step"]) for event in events if event["padding"] == PADDING]


def entry(text: str) -> str:
    """Names a stored answer or tool result by its text, so that an error in its place fails the check."""
    return {ANSWER: "answer", PADDING: "result"}.get(text, text)


async def _compute(deadline: float) -> None:
    """It stops at the deadline, since a store thread that it starves of the GIL can need minutes for one event."""
    while time.perf_counter() < deadline:
        until = time.perf_counter() + 0.001
        while time.perf_counter() < until:
            sum(range(100))
        await asyncio.sleep(0)


async def main(system: str, name: str, scale: str, window: str, url: str) -> None:
    work = WORKS[name].scaled(float(scale))
    do = getattr(importlib.import_module(f"on_{MODULES.get(system, system)}"), work.shape)

    async def measure(sized: Work, window_seconds: float) -> Sample:
        sample = Sample(base_mb=memory_mb(peak=False))
        while not sample.rounds or sample.seconds < window_seconds:
            with tempfile.TemporaryDirectory(dir=Path.cwd()) as fresh:
                trial = Trial(system, sized, Path(fresh, "bench.db"), url, sample, window_seconds)
                sample.count += trial.check(await do(trial))
                trial.commits.close()
        return sample

    # tellask is given the threshold as an argument, which the others do not have.
    if work.gc_threshold and system != "tellask":
        gc.set_threshold(work.gc_threshold)
    # Counters warm up by themselves, since a fresh store would mean a cold server.
    if not work.counts:
        await measure(work.warm_up(), 0)
    print(json.dumps(asdict(await measure(work, float(window)))))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
