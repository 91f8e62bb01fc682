"""Messages are handled exactly once and in order, and asks are answered, wherever the store or the process fails."""

import asyncio
import inspect
import os
import random
from contextlib import closing, suppress
from functools import partial
from itertools import count

import pytest
from support import WAIT, check_log, shuffled
from support.entities import Handler, entities

import tellask
from tellask import CallError, Deadlock, Function, Retry, Sequence, StoreError
from tellask.runtime.simulation.scheduling import SeededScheduler, VirtualLoop
from tellask.testing import VirtualClock, check_messages

START = 1_900_000_800
"""On the hour."""
FAULTS = ["crash", "lost reply", "refused", "failed read"]


@pytest.fixture(autouse=True)
def no_pause_after_repeated_crashes(monkeypatch):
    monkeypatch.setattr("tellask.actors.services.recovery.MAX_CUT_OFFS", 1000)


class FailingStore:
    """A real store with a fault at the writes with these numbers. Each session's batch in a commit is one write.

    Reads are many more, so of those each seventh counts.
    """

    def __init__(self, inner, fault, numbers):
        self.inner, self.fault, self.numbers = inner, fault, numbers
        self.writes = self.reads = self.faults = self.resumptions = 0
        self.is_dead, self.on_death = False, lambda: None
        self.release = inner.release  # The locks of a process end with it.
        for name, method in inspect.getmembers(inner, inspect.ismethod):
            if not name.startswith("_") and name not in ("release", "hint"):
                setattr(self, name, partial(self._call, name, method))
        if hasattr(inner, "hint"):
            self.hint = inner.hint

    def _call(self, name, method, *args):
        if self.is_dead:
            raise StoreError("the process has been killed")
        if self.fault == "failed read":
            self.reads += (is_read := name not in ("commit", "edit", "trim", "close"))
            if is_read and self.reads % 7 == 0 and self.reads // 7 in self.numbers:
                self.faults += 1
                raise StoreError(self.fault)
            return method(*args)
        for done, write in enumerate(args[0] if name == "commit" else [None] * (name in ("edit", "trim"))):
            # Many runs that only resume could use up all the writes between two faults, and none would get further.
            self.resumptions += (resumes := write is not None and b'"run_resumed"' in write.events[-1])
            if resumes and self.resumptions > 3:
                continue
            self.writes += 1
            if self.writes in self.numbers:
                self.faults, self.resumptions = self.faults + 1, 0
                if self.fault == "crash":
                    self.is_dead = True
                    self.on_death()
                if self.fault != "refused":
                    method(*([args[0][: done + 1]] if name == "commit" else args))
                raise StoreError(self.fault)
        return method(*args)


class Program:
    """A host that starts again after a crash, and repeats each request that has failed."""

    def __init__(self, store, topology, seed):
        self.store, self.topology, self.now = store, topology, START
        self.system, self._seeds = None, count(seed * 1000)

    def entity(self, name, key):
        return self.system.entity(self.topology, name, key)

    async def do(self, request=None):
        """Gives the request's answer, once all that it has caused is done."""
        while True:
            with suppress(StoreError):
                if self.store.is_dead or self.system is None:
                    await self._restart()
                answer = asyncio.ensure_future(request() if request else asyncio.sleep(0))
                settled = asyncio.create_task(self._settle(answer))
                self.store.on_death = settled.cancel
                await asyncio.wait([settled], timeout=300)  # In the loop's time. It only turns a hang into a failure.
                assert settled.done(), "the system never gets idle"
                answer.cancel()
                await asyncio.gather(answer, settled, return_exceptions=True)
                if not self.store.is_dead:
                    settled.result()
                    return answer.result()

    async def _settle(self, answer):
        for _ in range(10):
            was_answered = answer.done()
            await self.system.idle()
            if was_answered:
                return
        raise AssertionError("the system is idle, and a request has no answer")

    async def wait_until(self, seconds):
        while self.now < START + seconds:
            self.now += 5 if self.now < START + 80 else 20
            await self.do()

    async def check(self):
        """Gives the state of each entity."""
        self.store.numbers = ()
        await self.do()
        infos = await self.system.sessions()
        logs = {info.session: await self.system.events(info.session) for info in infos}
        for log in logs.values():
            check_log(log)
        assert check_messages(logs, delivered=True) == {}
        assert {info.status for info in infos} <= {"completed", "failed"}, infos
        found = await self.system.entities(self.topology)
        assert not [each for each in found if each.pending or each.failed or each.busy]
        return {f"{each.entity}/{each.key}": await self.entity(each.entity, each.key).state() for each in found}

    async def _restart(self):
        if self.system:
            await self.system.close()
        self.store.is_dead = False
        scheduler = SeededScheduler(asyncio.get_running_loop())
        scheduler.run_queue, scheduler.now = shuffled(next(self._seeds)).run_queue, lambda: self.now
        self.system = await tellask.System(self.store, _scheduler=scheduler).__aenter__()
        await self.system.host(self.topology)


def play(story, topology, new_store, fault, numbers, seed):
    async def main():
        program = Program(store, topology, seed)
        try:
            await story(program)
        except BaseException as error:
            error.add_note(f"with the fault {fault!r} at the writes {numbers}, and the seed {seed}")
            raise
        finally:
            await program.system.close()

    with closing(new_store()) as inner:
        store = FailingStore(inner, fault, numbers)
        # A loop that skips idle time, so that waiting for a retry costs none, and a seed reproduces a failure.
        with asyncio.Runner(loop_factory=lambda: VirtualLoop(random.Random(seed), instant=bool(seed % 2))) as runner:
            runner.run(main())
    assert store.faults


@pytest.fixture(params=["memory", "sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def new_store(request, tmp_path):
    numbers = count()
    if request.param == "postgres":
        return lambda: tellask.open_store(request.getfixturevalue("postgres").url())
    return lambda: tellask.open_store("memory" if request.param == "memory" else tmp_path / f"{next(numbers)}.db")


@pytest.fixture
def stride(request):
    """A store that syncs to disk gets only each eighth pass of the longest tests, unless this variable is set."""
    return (
        1 if request.node.callspec.params["new_store"] == "memory" or os.environ.get("TELLASK_TEST_EACH_WRITE") else 8
    )


def in_turn(story, topology, new_store, fault, period, offsets):
    """Each pass has a fault at every `period`-th write, from one of the `offsets` on."""
    for first in offsets:
        play(story, topology, new_store, fault, range(first, 10**6, period), first)


async def account(ctx, message):
    """Takes money, and passes some of it on along a route, now and then in two parts that must keep their order."""
    await ctx.set("balance", ctx.state.get("balance", 0) + message["amount"])
    await ctx.set("got", [*ctx.state.get("got", []), message["amount"]])
    if route := message.get("route"):
        if is_split := route[0] % 5 == 0:
            await ctx.tell("account", {"amount": 1}, key=route[0])
        await ctx.tell("account", {"amount": message["amount"] - 1 - is_split, "route": route[1:]}, key=route[0])
        await ctx.set("balance", ctx.state["balance"] - message["amount"] + 1)


BANK = entities(account=Handler(account, tells=["account"]))


async def move_money(accounts, program):
    routes = [list(range(first, accounts, 2)) for first in range(2)]
    unpaid = list(routes)

    async def pay_in():
        while unpaid:
            first, *rest = unpaid[-1]
            await program.entity("account", first).tell({"amount": 1000, "route": rest}, request_id="in")
            unpaid.pop()

    await program.do(pay_in)
    states = await program.check()
    assert sum(state["balance"] for state in states.values()) == 2000
    assert len(states) == accounts
    for route in routes:
        amount = 1000
        for key in route[1:]:
            parts = [1, amount - 2] if key % 5 == 0 else [amount - 1]
            assert states[f"account/{key}"]["got"] == parts
            amount = parts[-1]


@pytest.mark.parametrize("fault", FAULTS)
def test_money_moved_between_a_few_accounts_is_conserved_through_faults(new_store, fault):
    in_turn(partial(move_money, 6), BANK, new_store, fault, period=13, offsets=[1, 2])


@pytest.mark.slow
def test_money_moved_between_100_accounts_is_conserved_and_in_order_with_a_crash_after_each_append(new_store, stride):
    in_turn(partial(move_money, 100), BANK, new_store, "crash", period=24, offsets=range(1, 25, stride))


async def note(ctx, message):
    await ctx.set("seen", seen := [*ctx.state.get("seen", []), message])
    return len(seen)


async def checkout(ctx, place):
    await ctx.tell("box", "replaced", key="timed", after=50, name="review")
    await ctx.tell("box", "review", key="timed", after=70, name="review")
    await ctx.tell("box", "removed", key="timed", after=60, name="other")
    await ctx.unschedule("box", "other", key="timed")
    first = await ctx.ask("shaky", "ask", key="asked")
    try:
        late = await ctx.ask("slow", 30, key="a", timeout=10)
    except TimeoutError:
        late = "late"
    await ctx.sleep(5)
    return [place, first, late, await ctx.ask("slow", 1, key="a")]


async def slow(ctx, seconds):
    await ctx.sleep(seconds)
    return await note(ctx, seconds)


async def shaky(ctx, message):
    """The first run for a message fails, after it has sent one of its own."""
    await ctx.tell("box", message, key=ctx.key)
    if not ctx.run.endswith("-2"):
        raise ValueError("not yet")
    return await note(ctx, message)


async def peer(ctx, other):
    """Two that ask each other after the same sleep."""
    if other is None:
        return "answered"
    await ctx.sleep(3)
    try:
        outcome = await ctx.ask("peer", key=other)
    except Deadlock:
        outcome = "deadlock"
    await ctx.set("outcome", outcome)
    return outcome


async def ticker(ctx, message):
    if await note(ctx, message) == 3:
        await ctx.unschedule("ticker", "beat")


SHOP = entities(
    root="main",
    main=Sequence(steps=["desk", "checkout"]),
    desk=Handler(note, key="input"),
    checkout=Function(run=checkout, tells=["box"], asks=["slow", "shaky"], retry=Retry(attempts=2, backoff=0)),
    box=Handler(note),
    slow=Handler(slow),
    shaky=Handler(shaky, tells=["box"]),
    peer=Handler(peer, asks=["peer"]),
    ticker=Handler(ticker, tells=["ticker"], keep=100),
)


async def shop(program):
    do, entity = program.do, program.entity

    async def start():
        await program.system.start(SHOP, "front", session="s", request_id="r").accepted()

    async def fails():
        with pytest.raises(CallError, match="not yet"):
            await entity("shaky", "outside").ask("refused", request_id="r")

    async def resend():
        for message in await entity("shaky", "told").failed():
            await entity("shaky", "told").resend(message.id)

    await do(start)
    assert await do(lambda: entity("desk", "front").ask("again", request_id="r")) == 2
    await do(fails)
    await do(lambda: entity("shaky", "told").tell("tell", request_id="r"))
    await do(resend)
    await do(lambda: entity("ticker", "t").tell("tick", cron="* * * * *", name="beat", request_id="r"))
    await do(lambda: entity("peer", "a").tell("b", request_id="r"))
    await do(lambda: entity("peer", "b").tell("a", request_id="r"))
    await program.wait_until(400)
    states = await program.check()
    assert (await program.system.status("s")).output == [1, 1, "late", 2]
    assert (await program.system.info(entity("ticker", "t").session)).trimmed
    assert {states.pop(f"peer/{key}")["outcome"] for key in "ab"} == {"answered", "deadlock"}
    assert {name: state.get("seen") for name, state in states.items()} == {
        "desk/front": ["front", "again"],
        "box/timed": ["review"],
        "slow/a": [30, 1],
        "ticker/t": ["tick"] * 3,
        "shaky/asked": ["ask"],
        "box/asked": ["ask"],
        "shaky/told": ["tell"],
        "box/told": ["tell"],
        "shaky/outside": None,
        "box/outside": ["refused"],
    }


@pytest.mark.parametrize("fault", FAULTS)
def test_each_kind_of_message_and_wait_survives_some_faults(new_store, fault):
    in_turn(shop, SHOP, new_store, fault, period=19, offsets=[3])


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_each_kind_of_message_and_wait_survives_a_fault_at_each_write(new_store, stride, fault):
    in_turn(shop, SHOP, new_store, fault, period=20, offsets=range(1, 21, stride))


def test_a_sleeping_run_whose_waking_is_not_committed_is_woken_again(monkeypatch):
    async def main(ctx, input):
        await ctx.sleep(60)

    monkeypatch.setattr("tellask.actors.services.delivery.RETRY_SECONDS", 0)
    store = FailingStore(tellask.open_store("memory"), "refused", ())
    with tellask.System(store, clock=(clock := VirtualClock())) as system:
        system.start(entities("main", main=main), session="s")
        system.idle().get(WAIT)
        store.numbers = [store.writes + 1]
        clock.advance(60).get(WAIT)
        assert (store.faults, system.status("s").get(WAIT).status) == (1, "completed")


PEERS = entities(peer=Handler(peer, asks=["peer"]))


async def deadlock(program):
    for key, other in ("ab", "ba"):
        await program.do(lambda: program.entity("peer", key).tell(other, request_id="r"))  # noqa: B023
    await program.wait_until(10)
    assert {state["outcome"] for state in (await program.check()).values()} == {"answered", "deadlock"}


def test_a_deadlock_is_ended_after_a_crash_at_any_write():
    for number in range(1, 25):
        play(deadlock, PEERS, partial(tellask.open_store, "memory"), "crash", [number], seed=1)
