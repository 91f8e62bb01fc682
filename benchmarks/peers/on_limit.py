"""The limit: a loop with no runtime. It has a task for each agent, and a future and an encoding for each event.

All appends that wait are committed together, on the loop's own thread, in one row for each session. It keeps only the
counted events, supervises nothing, and could not resume. An entity is a number in a dict, so its asks share a commit.
"""

import asyncio
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Hashable
from contextlib import closing
from functools import cache

from asking import ask_all
from msgspec.json import decode, encode
from trial import Record, Trial, entry, steps_in
from work import ANSWER, INSTRUCTION, MODEL, PRAGMAS, PROMPT, look_up


class Log:
    def __init__(self, trial: Trial) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[Hashable, list[bytes]] = defaultdict(list)
        self._futures: list[asyncio.Future] = []
        self._rows: list[tuple[Hashable, bytes]] = []
        self._db = sqlite3.connect(trial.path) if trial.work.durable else None
        if self._db:
            self._db.executescript(f"{PRAGMAS} CREATE TABLE events (session, lines BLOB)")

    def append(self, session: Hashable, event: object) -> asyncio.Future:
        if not self._futures:
            self._loop.call_soon(self._commit)
        self._waiting[session].append(encode(event))
        self._futures.append(future := self._loop.create_future())
        return future

    def events(self) -> list[tuple[Hashable, object]]:
        rows = self._db.execute("SELECT * FROM events ORDER BY rowid") if self._db else self._rows
        return [(session, decode(line)) for session, lines in rows for line in lines.splitlines()]

    def close(self) -> None:
        if self._db:
            self._db.close()

    def _commit(self) -> None:
        rows = [(session, b"\n".join(lines)) for session, lines in self._waiting.items()]
        if self._db:
            with self._db:
                self._db.executemany("INSERT INTO events VALUES (?, ?)", rows)
        else:
            self._rows += rows
        for future in self._futures:
            future.set_result(None)
        self._waiting.clear()
        self._futures.clear()


async def fan_out(trial: Trial) -> Record:
    async def worker(log: Log, agent: int) -> None:
        session = agent if trial.work.shape == "sessions" else 0
        step = 0
        while trial.goes_on(step):
            await log.append(session, await trial.event(agent, step))
            step += 1

    return steps_in(await _run(trial, worker))


sessions = fan_out


async def turns(trial: Trial) -> Record:
    async def scripted(messages: list[dict]) -> dict:
        page = len(messages) // 2 - 1
        return {"arguments": encode({"page": page}).decode()} if page < trial.work.steps - 1 else {"content": ANSWER}

    async def streamed(messages: list[dict]) -> dict:
        request = encode({"model": MODEL, "messages": messages, "stream": True})
        async with http.post(f"{trial.url}/chat/completions", data=request) as response:
            chunks = [decode(line[6:]) for line in (await response.read()).splitlines() if line.startswith(b"data: {")]
        deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
        arguments = "".join(call["function"]["arguments"] for delta in deltas for call in delta.get("tool_calls", ()))
        return {"arguments": arguments} if arguments else {"content": "".join(d.get("content", "") for d in deltas)}

    async def worker(log: Log, agent: int) -> None:
        messages = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": PROMPT}]
        while True:
            reply = await (streamed if trial.work.http else scripted)(messages)
            messages.append({"role": "assistant", **reply})
            await log.append(0, [agent, messages[-1]])
            if "content" in reply:
                return
            messages.append({"role": "tool", "content": await look_up(**decode(reply["arguments"]))})
            await log.append(0, [agent, messages[-1]])

    if trial.work.http:
        # Imported late, so that it takes no memory in the work that has no use for it.
        import aiohttp

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            stored = await _run(trial, worker)
    else:
        stored = await _run(trial, worker)
    return [(agent, entry(message.get("content", "call"))) for agent, message in stored]


async def asks(trial: Trial) -> Record:
    counts = Counter()
    stored = cache(lambda: dict(log.events()))

    async def ask(key: str) -> int:
        counts[key] = count = counts[key] + 1
        await log.append(key, count)
        return count

    async def read(key: str) -> int:
        return stored()[key]

    with closing(Log(trial)) as log:
        return await ask_all(trial, ask, read)


async def _run(trial: Trial, worker: Callable[[Log, int], Awaitable[None]]) -> list:
    with closing(Log(trial)) as log:
        with trial.clock():
            await asyncio.gather(*(worker(log, agent) for agent in range(trial.work.agents)))
        return [event for _, event in log.events()]
