"""One measurement, in a process of its own: `trial.py SYSTEM WORK SCALE FOLDER URL` prints it as JSON."""

import asyncio
import gc
import importlib
import json
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from work import ANSWER, PADDING, WORKS, Work

Record = list[tuple[Hashable, int | str]]
"""What a system found in its store, in order: each agent's steps, the entries of its conversation, or an
entity's answers and then its count."""


class Trial:
    """What a system's module is given. The clock and all that an agent does between appends are the same for all."""

    def __init__(self, work: Work, path: Path, url: str) -> None:
        self.work = work
        self.path = str(path)
        self.url = url
        self.seconds = self.peak_mb = 0.0
        self._made = self._arrived = 0
        self._all_live = asyncio.Event()
        self._deadline = 0.0

    @contextmanager
    def clock(self) -> Iterator[None]:
        # Otherwise a full collection that the imports have made due could fall inside the clock.
        gc.collect()
        began = time.perf_counter()
        self._deadline = began + self.work.busy_seconds
        busy = asyncio.create_task(_compute(self._deadline)) if self.work.busy_seconds else None
        yield
        self.seconds = time.perf_counter() - began
        self.peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (
            20 if sys.platform == "darwin" else 10
        )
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
        expected = {
            "turns": ["call", "result"] * (steps - 1) + ["answer"],
            "asks": [*range(1, steps + 1), steps],
        }.get(work.shape, list(range(steps)))
        found = defaultdict(list)
        for agent, item in record:
            found[agent].append(item)
        whole = sum(items == expected for items in found.values())
        if not whole == len(found) == work.agents:
            sample = next((items[:12] for items in found.values() if items != expected), None)
            raise SystemExit(f"the store has a whole record for {whole} of {work.agents} agents; one has {sample}")
        return work.agents * steps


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


async def main(system: str, name: str, scale: str, folder: str, url: str) -> None:
    work = WORKS[name].scaled(float(scale))
    do = getattr(importlib.import_module(f"on_{system}"), work.shape)
    # Asks warm up by themselves, since a second round would start a cold server.
    warm_up = [] if work.shape == "asks" else [(work.warm_up(), "warm-up.db")]
    for sized, file in (*warm_up, (work, "bench.db")):
        trial = Trial(sized, Path(folder, file), url)
        count = trial.check(await do(trial))
    print(json.dumps({"seconds": trial.seconds, "count": count, "peak_mb": trial.peak_mb}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
