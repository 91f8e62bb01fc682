"""Runs a generated function on a virtual clock, stops it at each append, and compares replay with live."""

import asyncio
import json
import random
from contextlib import suppress
from functools import partial
from itertools import count

from functions import TOPOLOGY
from support import HookedStore, survivor

import tellask
from tellask.actors.kernel.lockstep import virtual_sleep
from tellask.actors.log.events import decode_event
from tellask.runtime.simulation.scheduling import EPOCH, SeededScheduler, VirtualLoop

EFFECTS = ("step_started", "agent_called", "message_awaited", "timer_started", "emitted", "state_set")
READ_LATER = (ValueError, TimeoutError, tellask.CallError)


class World:
    """The `deps` of one session. It keeps each execution as `(branch, length of the log when it began, trace)`."""

    def __init__(self, seed, lines=(), executions=()):
        self.rng = random.Random(seed)
        self.store = HookedStore(survivor(lines) if lines else None)
        self.executions = [each if each and each[1] <= len(lines) else None for each in executions]
        self.loop = VirtualLoop(self.rng, instant=False)
        if turn_seconds := self.rng.choice([0, 0, 3e-5]):  # So that timers also fire while a result is on its way.
            self.loop.clock.select = partial(_slow_turn, self.loop.clock, self.loop.clock.select, turn_seconds)
        self.loop.set_exception_handler(_unless_unread_failure)
        if lines:
            self.loop.clock.now = json.loads(lines[-1])["time"] - EPOCH + self.latency()
        self._numbers = count(1000 * len(lines))
        self._failed = set()

    @property
    def lines(self):
        return self.store.inner.read("s", 0, 100_000)

    def begin(self, branch, trace):
        self.executions.append((branch, len(self.lines), trace))
        return len(self.executions) - 1

    def latency(self):
        return self.loop.latency()

    def unique(self):
        return next(self._numbers)

    async def fail_once(self, key, label):
        await asyncio.sleep(self.latency())
        if key not in self._failed:
            self._failed.add(key)
            raise ValueError(label)
        return [label, self.unique()]

    def scheduler(self):
        return SeededScheduler(self.loop)

    def run(self, work):
        with virtual_sleep(), asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            return runner.run(work)

    async def see_through(self, program, close_at=None):
        """Run to the end, in a new system after each stop. The first is closed when the log reaches `close_at`."""
        result = await self.live(program, close_at)
        while result is None or result.status in ("waiting", "interrupted"):
            result = await self.live(program, waits=result.waits if result else ())
        return result

    async def live(self, program, close_at=None, waits=()):
        """One system's part of the run. It first answers one of `waits`, and may send a message at any time."""
        async with tellask.System(self.store, _scheduler=self.scheduler()) as system:
            if close_at is not None:
                self.store.after = lambda _: len(self.lines) >= close_at and system.close(grace=1000)
            if self.lines:
                run = system.resume(TOPOLOGY, "s", deps=self)
            else:
                run = system.start(TOPOLOGY, [0, program], session="s", deps=self)
            work, stopped = asyncio.create_task(self._drive(run, waits)), tellask.Future()
            work.add_done_callback(lambda _: stopped.resolve())
            self.loop.clock.stuck.on_done(stopped.resolve)
            await stopped
            self.store.after = None
            assert work.done(), f"the run hangs: {self.loop.clock.stuck.get()}"
            return work.result()

    async def _drive(self, run, waits):
        with suppress(tellask.SystemClosed):
            with suppress(tellask.Refused):  # The run has ended.
                if waits:
                    await run.send(self.unique(), self.rng.choice(waits).agent)
                if self.rng.random() < 0.3:
                    await asyncio.sleep(self.latency())
                    await run.send(self.unique(), self.rng.choice(["worker", "plain"]))
            return await run.result()

    def check(self, result, *, may_fail=False):
        """Whatever an execution acted on, it had seen all that the log's earlier effects were based on, and no else."""
        log = [json.loads(line) for line in self.lines]
        outputs = [event.get("output") for event in log if event["kind"] == "agent_finished"]
        returned = {output["execution"] for output in outputs if isinstance(output, dict)}
        for id, execution in enumerate(self.executions):
            if execution:
                branch, began, trace = execution
                earlier = [each[2] for each in self.executions[:id] if each and each[0] == branch]
                live = _committed(earlier, [event for event in log[:began] if event["branch"] == branch])
                acted_on = len(live) if id in returned else _after_last(trace, lambda entry: entry[0] == "did")
                length = min(acted_on, len(live))
                assert trace[:length] == live[:length], f"on replay after event {began}, {branch} saw something else"
        if result.status != "completed":
            assert may_fail, result.error.traceback or result.error if result.error else result
            assert result.error.type == "ReplayError", result.error.traceback or result.error
            assert "departs from the log at ordinal" in result.error.message
        violations = tellask.testing.check_log(map(decode_event, self.lines))
        assert not violations, violations[0]


def _slow_turn(clock, select, seconds, timeout):
    clock.now += seconds
    return select(timeout)


def _unless_unread_failure(loop, context):
    """asyncio reports the failures that a cancelled function had not yet read from its `as_completed`."""
    if "never retrieved" not in context["message"] or not isinstance(context["exception"], READ_LATER):
        loop.default_exception_handler(context)


def _after_last(trace, matches):
    return max((n for n, entry in enumerate(trace, 1) if matches(entry)), default=0)


def _committed(traces, events):
    """The latest trace that did all these events, up to the last of them."""
    did = [["did", "effect", event["ordinal"]] for event in events if event["kind"] in EFFECTS]
    did += [["did", "cancel", event["ordinal"]] for event in events if event["kind"] == "effect_cancelled"]
    if not did:
        return []
    trace = next((trace for trace in reversed(traces) if all(entry in trace for entry in did)), None)
    assert trace, "no one execution did all that is in the log"
    return trace[: _after_last(trace, did.__contains__)]


def replay_everywhere(program, seed, *, may_fail=False):
    """Gives how many runs there were, and how many of them refused to replay."""
    whole = World(seed)
    results = [whole.run(whole.see_through(program))]
    whole.check(results[0], may_fail=may_fail)
    lines = whole.lines
    for length in range(1, len(lines) - 1):
        killed, closed = World(f"{seed} {length}", lines[:length], whole.executions), World(seed)
        for world, close_at in ((killed, None), (closed, length)):
            try:
                results.append(world.run(world.see_through(program, close_at)))
                world.check(results[-1], may_fail=may_fail)
            except AssertionError as error:
                error.add_note(f"{'killed' if world is killed else 'closed'} after event {length}")
                error.add_note(b"\n".join(world.lines).decode())
                raise
    return len(results), sum(result.status != "completed" for result in results)
