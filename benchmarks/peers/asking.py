"""Sends the asks of a work, in the same way to every system."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable

from trial import Record, Trial

Call = Callable[[str], Awaitable[int]]

WARM_UP_KEYS = 200
SETTLE_SECONDS = 0.5
DEADLINE_SECONDS = 600
"""Less than a trial is given, so that one that hangs still stops its servers."""


async def ask_all(trial: Trial, ask: Call, read: Call) -> Record:
    """`ask(key)` adds one to that entity's counter and gives the sum, and `read(key)` gives the stored count.

    Each round has new entities in the same store, since a fresh store would mean a cold server.
    """
    work = trial.work
    answered: dict[str, list[int]] = {}

    async def answers(key: str) -> list[int]:
        if work.at_once:
            # Over many connections, the order of arrival is not that of sending.
            return sorted(await asyncio.gather(*(ask(key) for _ in range(work.steps))))
        return [await ask(key) for _ in range(work.steps)]

    async with asyncio.timeout(DEADLINE_SECONDS):
        # This also opens the connections.
        await asyncio.gather(*(ask(f"warm-up-{number}") for number in range(WARM_UP_KEYS)))
        await asyncio.sleep(SETTLE_SECONDS)
        for round_ in itertools.count():
            keys = [f"key-{round_}-{number}" for number in range(work.agents)]
            with trial.clock():
                counts = await asyncio.gather(*map(answers, keys))
            answered.update(zip(keys, counts, strict=True))
            if trial.window_is_full:
                break
        return [(key, count) for key, counts in answered.items() for count in (*counts, await read(key))]
