"""What entities cost as they grow. Work is counted, never timed."""

import asyncio
import sqlite3
import sys
from collections import Counter
from contextlib import closing

import pytest
from support import WAIT, Gate
from support.entities import Handler, collect, entities
from support.virtual import in_virtual_time

import tellask
from tellask.actors.kernel.dispatcher import Scheduler
from tellask.actors.services import delivery, scanner
from tellask.testing import VirtualClock


async def count(ctx, message):
    await ctx.set("n", n := ctx.state.get("n", 0) + 1)
    return n


COUNTER = entities(counter=Handler(count))


class Counted:
    """A memory store that counts its calls, and the events that are read."""

    def __init__(self):
        self.work, inner = Counter(), tellask.open_store("memory")
        for name in (name for name in dir(tellask.MailboxStore) if not name.startswith("_")):
            setattr(self, name, self._counting(name, getattr(inner, name)))

    def _counting(self, name, method):
        def call(*arguments):
            result = method(*arguments)
            self.work[name] += len(result) if name == "read" else 1
            return result

        return call


async def lines_run(work):
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        await work
    finally:
        sys.settrace(before)
    return lines


@pytest.mark.slow
def test_a_late_message_costs_what_an_early_one_did_in_a_new_process_too():
    store = Counted()

    async def cost_after(messages):
        async with tellask.System(store) as system:
            ref = system.entity(COUNTER, "counter", "a")
            await asyncio.gather(*(ref.ask() for _ in range(messages)))
        async with tellask.System(store) as system:
            ref = system.entity(COUNTER, "counter", "a")
            store.work.clear()
            return await lines_run(asyncio.gather(*(ref.ask() for _ in range(100)))), store.work["read"]

    early, late = asyncio.run(cost_after(100)), asyncio.run(cost_after(10_000))
    assert late[0] < 1.2 * early[0]
    assert late[1] <= 20


def test_timers_that_are_not_due_cost_a_host_nothing():
    async def idle_hour(store):
        scheduler = Scheduler()
        scheduler.now = lambda: loop.time() + 1
        loop = asyncio.get_running_loop()
        async with tellask.System(store, _scheduler=scheduler) as system:
            await asyncio.gather(*(system.entity(COUNTER, "counter", n).tell(after=86400) for n in range(1000)))
            await system.idle()
            await asyncio.sleep(1)
            store.work.clear()
            await asyncio.sleep(3600)
            return dict(store.work)

    assert in_virtual_time(idle_hour(Counted())) == {}


def test_after_downtime_overdue_messages_come_at_a_bounded_rate():
    clock, store, began = VirtualClock(), tellask.open_store("memory"), []

    async def note(ctx, message):
        began.append(asyncio.get_running_loop().time())

    agents = entities(box=Handler(note))
    with tellask.System(store, clock=clock) as system:
        for ack in [system.entity(agents, "box", n).tell(after=60) for n in range(300)]:
            ack.get(WAIT)
    clock.advance(86400).get(WAIT)

    async def catch_up():
        async with tellask.System(store, clock=clock) as system:
            system.host(agents)
            await system.idle()

    in_virtual_time(catch_up())
    assert len(began) == 300
    assert all(later - first > 0.09 for first, later in zip(began, began[2 * scanner.MAX_LATE :], strict=False))


def test_only_so_many_mailboxes_are_served_at_a_time_and_none_is_forgotten(monkeypatch):
    monkeypatch.setattr(delivery, "MAX_ACTIVE", 3)
    monkeypatch.setattr(delivery, "MAX_QUEUED", 2)
    gate, at_work, most = Gate(), set(), []

    async def work(ctx, message):
        at_work.add(ctx.key)
        most.append(len(at_work))
        await gate.wait()
        at_work.remove(ctx.key)
        return await ctx.ask("counter", key=ctx.key)

    agents = entities(box=Handler(work, asks=["counter"]), counter=Handler(count))
    with tellask.System("memory") as system:
        answers = [system.entity(agents, "box", n).ask() for n in range(20)]
        gate.reached(3)
        gate.open()
        assert ([answer.get(WAIT) for answer in answers], max(most)) == ([1] * 20, 3)


def test_a_damaged_row_holds_up_only_its_own_mailbox(tmp_path, caplog):
    clock, path, agents = VirtualClock(), tmp_path / "store.db", entities(box=Handler(collect))
    with tellask.System(path, clock=clock) as system:
        for key in "abc":
            system.entity(agents, "box", key).tell(f"for {key}", after=1).get(WAIT)
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE mailbox_rows SET data = CAST(replace(data, 'for b', 'for x') AS BLOB)")
    clock.advance(1).get(WAIT)
    with tellask.System(path, clock=clock) as system:
        answers = [system.entity(agents, "box", key).ask("next") for key in "bac"]
        assert [answer.get(WAIT) for answer in answers[1:]] == [2, 2]
        assert not answers[0].done
    assert any("box:b" in message for message in caplog.messages)
