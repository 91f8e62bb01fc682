"""Sends the asks of a work, in the same way to every system."""

import asyncio
from collections.abc import Awaitable, Callable

from trial import Record, Trial

Call = Callable[[str], Awaitable[int]]

WARM_UP_KEYS = 200
SETTLE_SECONDS = 1.5
DEADLINE_SECONDS = 600
"""Less than a trial is given, so that one that hangs still stops its servers."""


async def ask_all(trial: Trial, ask: Call, read: Call) -> Record:
    """`ask(key)` adds one to that entity's counter and gives the sum, and `read(key)` gives the stored count."""
    work = trial.work
    keys = [f"key-{number}" for number in range(work.agents)]

    async def answers(key: str) -> list[int]:
        if work.at_once:
            # Over many connections, the order of arrival is not that of sending.
            return sorted(await asyncio.gather(*(ask(key) for _ in range(work.steps))))
        return [await ask(key) for _ in range(work.steps)]

    async with asyncio.timeout(DEADLINE_SECONDS):
        # This opens the connections and reaches each partition. The measured entities are still new.
        await asyncio.gather(*(ask(f"warm-up-{number}") for number in range(WARM_UP_KEYS)))
        await asyncio.sleep(SETTLE_SECONDS)
        with trial.clock():
            answered = await asyncio.gather(*map(answers, keys))
        return [
            (key, count) for key, counts in zip(keys, answered, strict=True) for count in (*counts, await read(key))
        ]
