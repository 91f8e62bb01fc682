"""Small systems of entities whose end does not depend on the order of messages, and what that end has to be.

A description is JSON: `{"senders": [agent, ...], "entities": [agent, ...]}`. Messages go only to later entities, so
they end and never deadlock. Each message is the path that led to it, and an entity adds up a checksum of those.

With `"racy": true` the end is left to timing: asks go round in cycles, timeouts are short, and mailboxes small.
"""

import asyncio
from collections import Counter

from hypothesis import strategies as st
from leaves import digest
from topologies import PlannedError, async_step, flaky_step

import tellask

LONG = 30 * 86400
"""Seconds. Nothing takes this long, so a timeout of this length never fires."""
TICKS = 2


@st.composite
def descriptions(draw):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    def op(first):
        first = 0 if racy else first
        kinds = ["step", "sleep", "flaky", "cancelled sleep", "cron"]
        kinds += ["tell", "tell", "ask", "ask", "asks", "wait", "withdrawn"] * 2 * (first < count)
        to = {"to": pick(*range(first, count)), "key": pick(0, 0, 1)} if first < count else {}
        return {"op": pick(*kinds), "seconds": pick(None, 0, 0.2, 3, 86400), **to}

    def agent(first):
        ops = [op(first) for _ in range(pick(2, 1, 3) if first < count or racy else pick(0, 1))]
        return {
            "ops": ops,
            "fails": pick(0, 0, 0, 2) if first else 0,
            "timeout": pick(None, None, 2 if racy and first else LONG),
        }

    count, racy = pick(2, 1, 3), pick(False, False, True)
    senders = [agent(0) for _ in range(pick(2, 1, 3))]
    return {"senders": senders, "entities": [agent(n + 1) for n in range(count)], "racy": racy}


def has_failed(agent, message):
    return agent["fails"] and digest(message) % agent["fails"] == 0


def interpret(description):
    """The run's output, and the total of each entity by its name and key."""
    totals = Counter()

    def handle(op, message):
        agent = description["entities"][op["to"]]
        output = run(agent, message)
        if has_failed(agent, message):
            return "failed"
        totals[f"entity{op['to']}", str(op["key"])] += digest(message) + 1
        return output

    def run(agent, message):
        got = []
        for n, op in enumerate(agent["ops"]):
            path = f"{message}.{n}"
            match op["op"]:
                case "tell":
                    handle(op, path)
                case "ask" | "wait":
                    got.append(handle(op, path))
                case "asks":
                    got += [handle(op, f"{path}{each}") for each in "ab"]
                case "step":
                    got.append(digest(n))
                case "cron":
                    totals["ticker", path] += TICKS
        return digest(message, got)

    return [run(agent, f"s{n}") for n, agent in enumerate(description["senders"])], totals


async def answer(future):
    try:
        return await future
    except (tellask.CallError, tellask.Deadlock, tellask.MailboxFull, TimeoutError):
        return "failed"


async def perform(ctx, op, n, path, racy):
    to, key, seconds = f"entity{op.get('to')}", op.get("key"), op["seconds"]
    timeout = seconds if racy else LONG if seconds else None
    match op["op"] if path.count(".") < 3 or not racy else "step":
        case "tell":
            await answer(ctx.tell(to, path, key=key, after=seconds))
        case "withdrawn":
            await answer(ctx.tell(to, path, key=key, after=seconds if racy else LONG, name=path))
            await ctx.unschedule(to, path, key=key)
        case "ask":
            return [await answer(ctx.ask(to, path, key=key, timeout=timeout))]
        case "asks":
            return await asyncio.gather(*[answer(ctx.ask(to, f"{path}{each}", key=key)) for each in "ab"])
        case "wait":
            done, late = await ctx.wait([ctx.ask(to, path, key=key)], timeout=timeout)
            return [await answer(done[0]) if done else late[0].cancel()]
        case "step":
            return [await ctx.step(async_step, n)]
        case "flaky":
            await ctx.step(flaky_step, ctx.deps, path)
        case "sleep":
            await ctx.sleep(seconds or 0)
        case "cancelled sleep":
            long = ctx.sleep(LONG)
            await ctx.sleep(seconds or 0)
            long.cancel()
        case "cron":
            await ctx.tell("ticker", None, key=path, cron="0 * * * *", name="beat")
    return []


async def tick(ctx, message):
    await ctx.set("total", total := ctx.state.get("total", 0) + 1)
    if total == TICKS:
        await ctx.unschedule("ticker", "beat")


def function_of(agent, names, racy, message=None):
    async def run(ctx, given):
        path, got = message or given, []
        for n, op in enumerate(agent["ops"]):
            got += await perform(ctx, op, n, f"{path}.{n}", racy)
        if ctx.key is not None:
            await ctx.set("total", ctx.state.get("total", 0) + digest(path) + 1)
        if has_failed(agent, path):
            raise PlannedError(path)
        return digest(path, got)

    retry = tellask.Retry(attempts=4, backoff=0) if any(op["op"] == "flaky" for op in agent["ops"]) else None
    return tellask.Function(run=run, asks=names, tells=[*names, "ticker"], retry=retry, timeout=agent["timeout"])


def build(description):
    """A run needs an empty set as its `deps`."""
    names = [f"entity{n}" for n in range(len(description["entities"]))]
    racy = description["racy"]
    agents = {f"s{n}": function_of(agent, names, racy, f"s{n}") for n, agent in enumerate(description["senders"])}
    agents["main"] = tellask.Parallel(branches=list(agents))
    for n, agent in enumerate(description["entities"]):
        agents[names[n]] = tellask.Entity(agent=f"on{n}", max_mailbox=3 if racy else 100_000)
        agents[f"on{n}"] = function_of(agent, names if racy else names[n + 1 :], racy)
    agents["ticker"], agents["tick"] = tellask.Entity(agent="tick"), tellask.Function(run=tick, tells=["ticker"])
    return tellask.Topology(root="main", agents=agents)
