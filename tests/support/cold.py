"""One session on a virtual clock, in which each command gets a new system, so that each one replays from the log."""

import asyncio
import json
import random

import tellask
from support import check_log, survivor, topology
from tellask.actors.kernel.lockstep import virtual_sleep
from tellask.actors.log.events import decode_event
from tellask.runtime.simulation.scheduling import SeededScheduler, VirtualLoop


async def after(seconds, value=None):
    """A step that takes this long. It raises a value that is an exception."""
    await asyncio.sleep(seconds)
    if isinstance(value, Exception):
        raise value
    return value


async def sleeper(ctx, input):
    return await ctx.step(after, *input)


class Cold:
    """`agents` may be replaced between commands, as by a deploy. `now` is the clock, in seconds since the start."""

    def __init__(self, main, **others):
        self.deploy(main, **others)
        self.store = tellask.open_store("memory")
        self.now = 0.0
        self.deps = None

    def deploy(self, main, **others):
        self.agents = topology(main=main, **others)

    def start(self, input=None):
        return self._run(lambda system: system.start(self.agents, input, session="s", deps=self.deps))

    def resume(self):
        return self._run(lambda system: system.resume(self.agents, "s", deps=self.deps))

    def send(self, data, to=None, after=0):
        """Send a message to the waiting run, or else resume the run and send it `after` some seconds."""

        async def steer(run):
            if after:
                await asyncio.sleep(after)
            await run.send(data, to)

        begin = tellask.System.resume if after else tellask.System.attach
        return self._run(lambda system: begin(system, self.agents, "s", deps=self.deps), steer)

    def kill_after(self, kind, count=1):
        """Leave the log as a kill after that event would have, and set the clock back to then."""
        lines = self.store.read("s", 0, 10_000)[: self.events(kind)[count - 1].seq]
        self.store, self.now = survivor(lines), json.loads(lines[-1])["time"] - json.loads(lines[0])["time"]

    def events(self, kind=None):
        return [event for event in map(decode_event, self.store.read("s", 0, 10_000)) if kind in (None, event.kind)]

    def _run(self, begin, steer=None):
        async def command():
            async with tellask.System(self.store, _scheduler=SeededScheduler(loop)) as system:
                run = begin(system)
                if steer:
                    await steer(run)
                return await run.result()

        loop = VirtualLoop(random.Random(0), instant=True)
        loop.latency = lambda scale=1: 1e-5  # So that a commit takes more turns of the loop than a delivery.
        loop.clock.now = self.now
        with virtual_sleep(), asyncio.Runner(loop_factory=lambda: loop) as runner:
            result = runner.run(command())
        self.now = loop.time()
        check_log(self.events())
        return result
