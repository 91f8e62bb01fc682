"""Generated function agents. A program is JSON, and the agent that runs it notes all that it sees in a trace.

A job is `[kind, argument]` and starts one effect. A statement is `[name, *arguments]`. Futures that a statement leaves
unfinished stay in the background, where later statements wait for them, look at them or cancel them.
"""

import asyncio
import json
import time
import zlib

import pykka
from hypothesis import strategies as st

import tellask

FAILURES = (ValueError, TimeoutError, tellask.CallError, tellask.Cancelled)
EVERYWHERE = ("start", "take", "emit", "wait", "cancel", "patched", "state")
ASYNC = (*EVERYWHERE, "gather", "race", "as_completed", "group")
OWN_TIMERS = ("limit", "race_for", "poll")
"""The statements that depend on a timer which the log does not hold."""
FIRST_RELEASE = ("start", "take", "emit", "gather", "race", "as_completed", "group", "limit")

_seconds = st.sampled_from([0, 0.001, 0.03, 1])


def programs(names, depth=1, size=5):
    """Programs of these statements, for an async function. Its calls run smaller ones, to this depth."""
    jobs = [
        st.tuples(st.just("step"), st.sampled_from([False, False, True])),
        st.tuples(st.just("step"), st.just(False)),
        st.tuples(st.just("receive"), st.none() | _seconds),
        st.tuples(st.sampled_from(["flaky", "broken"]), st.none()),
    ]
    if depth:
        plain = [name for name in names if name in (*EVERYWHERE, "limit", "poll")]
        jobs.append(st.tuples(st.sampled_from(["worker", "chain"]), programs(names, depth - 1, 2)))
        jobs.append(st.tuples(st.just("plain"), programs(plain, depth - 1, 3)))
    job, flag, index = st.one_of(jobs), st.booleans(), st.integers(0, 3)
    some = st.lists(job, min_size=1, max_size=3)
    arguments = {
        "start": (some,),
        "take": (st.none() | job, index),
        "emit": (flag,),
        "wait": (some, st.integers(1, 3), st.none() | _seconds),
        "cancel": (index,),
        "patched": (st.sampled_from("ab"),),
        "state": (),
        "gather": (some, flag),
        "race": (some, flag, st.sampled_from([asyncio.FIRST_COMPLETED, asyncio.FIRST_EXCEPTION])),
        "as_completed": (some, st.none() | job, flag),
        "group": (some, flag, st.integers(0, 2)),
        "limit": (some, _seconds, flag),
        "race_for": (some, flag, _seconds),
        "poll": (some, _seconds),
    }
    statement = st.one_of([st.tuples(st.just(name), *arguments[name]) for name in names])
    return st.lists(statement, min_size=size // 2, max_size=size)


def plain_programs(names, **size):
    """Programs whose one statement calls a plain function, which may call others."""
    program = programs([name for name in names if name in (*EVERYWHERE, "limit", "poll")], **size)
    return program.map(lambda inner: [("take", ("plain", inner), 0)])


class _Blocking:
    """Lets a plain function share the statements below: awaiting this blocks the thread, and never yields."""

    def __init__(self, future):
        self._future = future

    def __await__(self):
        return self._future.get()
        yield


class Interpreter:
    """A trace holds `["saw", ...]` for what the code saw, and `["did", ...]` for what it then asked to be logged."""

    def __init__(self, ctx, label, plain):
        self.ctx, self.plain = ctx, plain
        self.trace = [["saw", label]]
        self.id = ctx.deps.begin(ctx.branch, self.trace)
        self.effects = 0
        self.background = {}
        """The ordinal of each future that has not been seen to end."""

    async def run(self, program):
        for name, *arguments in program:
            await getattr(self, f"do_{name}")(*arguments)
        return {"execution": self.id, "saw": self.digest()}

    def digest(self):
        return zlib.crc32(json.dumps(self.trace).encode())

    def saw(self, *what):
        self.trace.append(["saw", *what])

    def did_effect(self):
        self.trace.append(["did", "effect", self.effects])
        self.effects += 1

    def awaitable(self, future):
        return _Blocking(future) if self.plain else future

    def begin(self, job):
        """Its arguments depend on all that the function has seen."""
        (kind, argument), ctx = job, self.ctx
        if kind == "step":
            future = ctx.step(work, ctx.deps, self.digest(), argument)
        elif kind == "receive":
            future = ctx.receive(argument)
        else:
            future = ctx.call(kind, [self.digest(), argument])
        self.background[future] = self.effects
        self.did_effect()
        return future

    def begin_all(self, jobs):
        """Gives the new futures, after those that were in the background."""
        for job in jobs:
            self.begin(job)
        return list(self.background)

    async def value_of(self, future, *, catch=True):
        try:
            value = await self.awaitable(future)
        except FAILURES as error:
            self.saw(self.background.pop(future, None), type(error).__name__)
            if not catch:
                raise
        else:
            self.saw(self.background.pop(future, None), getattr(value, "data", value))

    def pick(self, index):
        return list(self.background)[index % len(self.background)]

    async def do_start(self, jobs):
        self.begin_all(jobs)

    async def do_take(self, job, index):
        if job or self.background:
            await self.value_of(self.begin(job) if job else self.pick(index))

    async def do_emit(self, awaited):
        ack = self.ctx.emit(self.digest())
        self.did_effect()
        if awaited:
            self.saw((await self.awaitable(ack)).seq)

    async def do_state(self):
        self.saw(self.ctx.state.get("notes"))
        self.ctx.set("notes", self.digest())
        self.did_effect()

    async def do_patched(self, name):
        """Unchanged code always takes the new side."""
        self.saw(self.ctx.patched(name))

    async def do_cancel(self, index):
        if self.background:
            future = self.pick(index)
            self.saw(was_cancelled := future.cancel())
            if was_cancelled:
                self.trace.append(["did", "cancel", self.background[future]])
            await self.value_of(future)

    async def do_wait(self, jobs, count, timeout):
        waited = self.ctx.wait(self.begin_all(jobs), count, timeout)
        if timeout is not None:
            self.did_effect()
        done, pending = await self.awaitable(waited)
        self.saw([self.background[future] for future in pending])
        for future in done:
            await self.value_of(future)

    async def do_gather(self, jobs, return_exceptions):
        futures = self.begin_all(jobs)
        try:
            await asyncio.gather(*futures, return_exceptions=return_exceptions)
        except FAILURES as error:
            self.saw(type(error).__name__)
        else:
            for future in futures:
                await self.value_of(future)

    async def do_race(self, jobs, in_tasks, return_when, timeout=None):
        parts = {_quiet_task(future) if in_tasks else future: future for future in self.begin_all(jobs)}
        done, _ = await asyncio.wait(parts, return_when=return_when, timeout=timeout)
        for part, future in parts.items():
            if part in done:
                await self.value_of(future)

    async def do_race_for(self, jobs, in_tasks, timeout):
        await self.do_race(jobs, in_tasks, asyncio.FIRST_COMPLETED, timeout)

    async def do_as_completed(self, jobs, follow_up, awaited):
        futures = self.begin_all(jobs)
        for next_one in asyncio.as_completed(futures):
            try:
                value = await next_one
            except FAILURES as error:
                value = type(error).__name__
            self.saw(getattr(value, "data", value))
            if follow_up and (future := self.begin(follow_up)) and awaited:
                await self.value_of(future)
        for future in futures:
            await self.value_of(future)

    async def do_group(self, jobs, catch, depth):
        async def nested(futures, depth):
            async with asyncio.TaskGroup() as group:
                for future in futures:
                    group.create_task(nested([future], depth - 1) if depth else self.value_of(future, catch=catch))

        try:
            await nested(self.begin_all(jobs), depth)
        except* FAILURES:
            self.saw("the group failed")

    async def do_limit(self, jobs, seconds, as_block):
        futures = [self.begin(job) for job in jobs]
        try:
            if self.plain:
                futures[0].get(seconds)
            elif as_block:
                async with asyncio.timeout(seconds):
                    for future in futures:
                        await self.value_of(future)
                return
            else:
                await asyncio.wait_for(futures[0], seconds)
        except (*FAILURES, pykka.Timeout) as error:
            self.saw(type(error).__name__)
        else:
            await self.value_of(futures[0])

    async def do_poll(self, jobs, seconds):
        futures = self.begin_all(jobs)
        if not all([future.done for future in futures]):  # noqa: C419
            time.sleep(seconds) if self.plain else await asyncio.sleep(seconds)
        self.saw([bool(future.done) for future in futures])


def _quiet_task(future):
    task = asyncio.ensure_future(future)
    task.add_done_callback(lambda task: task.cancelled() or task.exception())
    return task


async def work(world, label, fails):
    await asyncio.sleep(world.latency())
    if fails:
        raise ValueError(label)
    return [label, world.unique()]


async def worker(ctx, input):
    return await Interpreter(ctx, input[0], plain=False).run(input[1])


def plain(ctx, input):
    try:
        Interpreter(ctx, input[0], plain=True).run(input[1]).send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("a plain function yielded")


async def flaky(ctx, input):
    return await ctx.step(ctx.deps.fail_once, ctx.idempotency_key, input[0])


async def broken(ctx, input):
    await ctx.step(work, ctx.deps, input[0], True)


async def echo(ctx, input):
    return input


_CALLS = ["worker", "plain", "chain", "flaky", "broken"]
TOPOLOGY = tellask.Topology(
    root="worker",
    state={"notes": tellask.StateKey(reduce="append")},
    agents={
        "worker": tellask.Function(run=worker, calls=_CALLS),
        "plain": tellask.Function(run=plain, calls=_CALLS),
        "chain": tellask.Sequence(steps=["worker", "echo"]),
        "echo": tellask.Function(run=echo),
        "flaky": tellask.Function(run=flaky, retry=tellask.Retry(attempts=3, backoff=0.01)),
        "broken": tellask.Function(run=broken, retry=tellask.Retry(attempts=2, backoff=0.01)),
    },
)
