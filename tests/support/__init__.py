"""Parts that many tests share."""

import asyncio
import json
import random
import threading
from collections import deque

import tellask
import tellask.testing
from tellask.actors.kernel.dispatcher import Scheduler

WAIT = 30
"""Seconds. No test depends on this; it only turns a hang into a failure."""


def topology(state=None, limits=None, models=None, **agents):
    """A topology whose root is its first agent. A bare function stands for a function agent."""
    agents = {name: tellask.Function(run=spec) if callable(spec) else spec for name, spec in agents.items()}
    return tellask.Topology(
        root=next(iter(agents)),
        agents=agents,
        state=state or {},
        limits=limits or tellask.Limits(),
        models=models or {},
    )


def finish(system, topology, input=None, *, model=None, **options):
    """Start a run and wait until it stops."""
    models = None if model is None else {"default": model}
    return system.start(topology, input, models=models, **options).result().get(WAIT)


def completed(result):
    assert result.status == "completed", result.error.traceback or result.error if result.error else result
    return result.output


def events(system, session, kind=None):
    return [event for event in system.events(session).get(WAIT) if kind in (None, event.kind)]


def wait_for_event(system, session, kind, count=1, branch=None):
    """Block until the log holds that many events of a kind, and give the last."""
    with system.subscribe(session) as subscription:
        for event in subscription:
            count -= event.kind == kind and branch in (None, event.branch)
            if not count:
                return event
    raise AssertionError(f"the system closed before {kind}")


class Gate:
    """Holds threads and coroutines until it is opened, and tells when they have arrived."""

    def __init__(self):
        self._open = tellask.Future()
        self._arrivals = threading.Semaphore(0)

    def open(self):
        self._open.resolve()

    def reached(self, times=1):
        for _ in range(times):
            assert self._arrivals.acquire(timeout=WAIT), "nobody reached the gate"

    def block(self):
        """Wait as foreign code would, without giving up a place in the pool."""
        opened = threading.Event()
        self._open.on_done(opened.set)
        self._arrivals.release()
        assert opened.wait(WAIT), "the gate was never opened"

    async def wait(self, ctx=None, input=None):
        self._arrivals.release()
        await self._open


async def forever(ctx=None, input=None):
    await asyncio.Event().wait()


class HookedStore:
    """A real store that calls `before(batches)` and `after(batches)` around each commit, on the store's thread."""

    def __init__(self, inner=None, before=None, after=None):
        self.inner = inner or tellask.open_store("memory")
        self.before, self.after = before, after
        self.commits = []
        self.events_read = 0
        for name in ("acquire", "release", "mark", "sessions", "info", "delete", "close"):
            setattr(self, name, getattr(self.inner, name))

    def commit(self, batches):
        if self.before:
            self.before(batches)
        answers = self.inner.commit(batches)
        self.commits.append(list(batches))
        if self.after:
            self.after(batches)
        return answers

    def read(self, session, after, limit):
        lines = self.inner.read(session, after, limit)
        self.events_read += len(lines)
        return lines

    @property
    def bytes_written(self):
        batches = [batch for commit in self.commits for batch in commit]
        return sum(len(data) for b in batches for data in (*b.events, *(value for _, value in b.marks)))


def survivor(lines):
    """The store as a kill would leave it, had it come right after these events."""
    store = tellask.open_store("memory")
    (lease,) = store.acquire(["s"])
    status = next(s for line in reversed(lines) if (s := run_status(json.loads(line))))
    store.commit(
        [tellask.Batch(session="s", epoch=lease.epoch, first_seq=1, events=tuple(lines), time=0, status=status)]
    )
    store.release("s")
    return store


def run_status(event):
    return event.get("status", "running") if event["kind"].startswith("run_") else None


def holds(batches, kind):
    return any(f'"kind":"{kind}"'.encode() in line for batch in batches for line in batch.events)


class ShuffledRunQueue:
    """Delivers to ready mailboxes in a seeded order, and keeps each mailbox's own order."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self._arrived = deque()
        self._boxes = {}

    def append(self, delivery):
        self._arrived.append(delivery)

    def appendleft(self, delivery):
        self._boxes.setdefault(delivery[0], deque()).appendleft(delivery)

    def popleft(self):
        while self._arrived:
            delivery = self._arrived.popleft()
            self._boxes.setdefault(delivery[0], deque()).append(delivery)
        mailbox = self._random.choice(list(self._boxes))
        delivery = self._boxes[mailbox].popleft()
        if not self._boxes[mailbox]:
            del self._boxes[mailbox]
        return delivery

    def __len__(self):
        return len(self._arrived) + len(self._boxes)


def shuffled(seed):
    scheduler = Scheduler()
    scheduler.run_queue = ShuffledRunQueue(seed)
    return scheduler


def check_log(log):
    assert tellask.testing.check_log(log) == []


def check_conversation(messages):
    """What providers demand: the results of a turn's calls come right after it, one each."""
    for before, message in zip((None, *messages), (*messages, None), strict=True):
        asked = [call.id for call in before.calls] if before else []
        answered = [part.id for part in message.content] if message and message.role == "tool" else []
        assert asked == answered
    ids = [call.id for message in messages for call in message.calls]
    assert len(set(ids)) == len(ids)
