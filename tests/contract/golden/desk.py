"""The topologies of the golden stores of format 2, which hold what that format added.

Release 0.2.0 wrote `format2.db` and `format2.sql` by running this file. They are never written again.
"""

import asyncio
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import shop

import tellask
from tellask import LLM, Entity, Function, Item, Map
from tellask.testing import ScriptedModel, VirtualClock, call

START = datetime(2026, 1, 5, tzinfo=UTC)
WRITTEN = START + timedelta(days=3)
"""The time on the clock of the store's last event."""
LARGE = "".join(f"line {number} of a large value\n" for number in range(1500))
SECRET = "correct-horse-battery"


async def count(ctx, change):
    if change == "fail" and ctx.deps == "first":
        raise ValueError("it fails once")
    if change == "hold":
        change = (await ctx.receive()).data
    await ctx.set("total", total := ctx.state.get("total", 0) + (100 if change == "fail" else change))
    return total


async def order(ctx, key):
    await ctx.sleep(3600 if key == "later" else 0)
    return await ctx.ask("counter", 1, key=key)


COUNTERS = tellask.Topology(
    name="counters",
    root="order",
    agents={
        "order": Function(run=order, asks=["counter"]),
        "counter": Entity(agent="count", keep="1d"),
        "count": Function(run=count),
    },
)


def numbers(ctx, _):
    for number in range((ctx.cursor or 0) + 1, 9):
        yield Item(number, cursor=number)


async def square(ctx, number):
    return (await ctx.receive()).data if number == 5 else number * number


def keep(ctx, result):
    if isinstance(ctx.deps, list):
        ctx.deps.append(result)


BATCH = tellask.Topology(
    name="batch",
    agents={"main": Map(source=numbers, agent="square", sink=keep, max_concurrency=1), "square": Function(run=square)},
)
ECHO = tellask.Topology(name="echo", agents={"main": Function(run=lambda ctx, value: value, save_as="last")})


def chat(request):
    last = request.messages[-1]
    return f"{request.instruction} {request.messages[0].text} {last.text}" if last.role == "tool" else call("locate")


CHAT = tellask.Topology(name="chat", agents={"main": LLM(model="chat")})
MODELS = shop.MODELS | {"chat": ScriptedModel(chat)}


async def fill(where):
    clock = VirtualClock(START)
    async with tellask.System(where, MODELS, clock=clock, secrets=[SECRET]) as system:
        await system.host(COUNTERS, deps="first")
        counter, held = (system.entity(COUNTERS, "counter", key) for key in ("a", "held"))
        for _ in range(3):
            await counter.ask(1)
            await clock.advance(timedelta(days=1))
        await counter.ask(1, request_id="fourth")
        await counter.tell("fail")
        await counter.tell(10, after=7200, name="bonus")
        await system.entity(COUNTERS, "counter", "daily", tenant="acme").tell(1, cron="0 9 * * *", name="tick")
        await held.tell("hold")
        for key in ("later", "held"):
            await system.start(COUNTERS, key, session=f"asleep {key}").accepted()
        await clock.advance(0)

        await system.start(BATCH, session="batch").result()
        await system.start(ECHO, [LARGE, SECRET], session="large").result()
        history = [{"role": "user", "content": "I am Ann."}, {"role": "assistant", "content": "Hello."}]
        options = {"history": history, "instruction": "Kindly.", "tools": [{"name": "locate"}]}
        await system.start(CHAT, "Where am I?", session="chat", **options).result()
        run = system.start(shop.SHOP, ["a very long name"], session="edited")
        await run.approve((await run.result()).waiting[0].id, "bo", args={"amount": 120})
        await run.result()
        await clock.advance(1)
    await shop.fill(where)


def write(where):
    """`shop.fill` ends its process midway. By a relative name, this file puts no folder in a stored traceback."""
    command = [sys.executable, "-c", "import runpy; runpy.run_path('desk.py', run_name='__main__')", "--fill", where]
    assert subprocess.run(command, cwd=Path(__file__).parent, check=False).returncode == 9


if __name__ == "__main__":
    if sys.argv[1] == "--fill":
        asyncio.run(fill(sys.argv[2]))
    else:
        sys.path.append(str(Path(__file__).parents[2]))
        from support.postgres import Postgres

        file, dump = (Path(sys.argv[1]).resolve().with_suffix(suffix) for suffix in (".db", ".sql"))
        write(os.fspath(file))
        with closing(sqlite3.connect(file)) as database:
            database.execute("VACUUM")
        for leftover in file.parent.glob(f"{file.name}-*"):
            leftover.unlink()
        with Postgres() as server:
            write(url := server.url())
            dump.write_text(server.dump(url))
