"""A run that is killed goes on from its log, and ends as an unbroken one does."""

import asyncio
import errno
from collections import Counter
from functools import partial

import pytest
from support import (
    WAIT,
    Gate,
    HookedStore,
    check_conversation,
    check_log,
    completed,
    events,
    finish,
    forever,
    shuffled,
    survivor,
    topology,
    wait_for_event,
)

import tellask
from tellask import (
    LLM,
    Edge,
    Entity,
    Function,
    Graph,
    Loop,
    Map,
    Parallel,
    Retry,
    Route,
    Router,
    Sequence,
    StateKey,
    tool,
)
from tellask.testing import ScriptedModel, call


class World:
    """A topology with every kind of agent and effect, which notes all that it does outside."""

    def __init__(self):
        self.did = Counter()
        self.keys = set()
        self.model = ScriptedModel(self.answer)

        @tool(idempotent=True)
        async def look(ctx, n: int) -> int:
            """Look a number up."""
            self.did["tool", ctx.branch] += 1
            ctx.set("seen", n)
            return await ctx.step(self.work, ctx, n)

        @tool(needs_approval=True)
        def pay(ctx) -> None:
            """Pay."""
            self.did["payment", ctx.branch] += 1

        self.topology = topology(
            main=Sequence(
                steps=["hurry", "plan", "both", "rounds", "web", "shop", "choose"], result="[output, state.seen]"
            ),
            hurry=Function(run=self.hurry, calls=["unused"], tells=["hurry"]),
            plan=Function(run=self.plan, save_as="plan"),
            both=Parallel(branches=["each", "talker", "listener"]),
            each=Map(agent="item", max_concurrency=2, join="settled"),
            item=Sequence(steps=["ask", "check"]),
            ask=LLM(tools=[look], output=list[int], save_as="seen"),
            check=Function(run=self.check, retry=Retry(attempts=2, backoff=0)),
            talker=Function(run=self.talker, tells=["listener"]),
            listener=self.listener,
            rounds=Loop(body="clerk", until="round == 2"),
            clerk=LLM(prompt="Round {{ round }}: {{ input }}", tools=[pay]),
            web=Graph(
                edges=["boss -> race -> meet", "boss -> desk -> meet", Edge(source="boss", to="unused", when="false")]
            ),
            boss=Function(run=self.boss, calls=["lead", "pair"]),
            lead=LLM(calls=["pair"]),
            pair=Map(agent="double", over="[input, input + 1]", save_as="seen"),
            double=Function(run=self.double, save_as="seen"),
            race=Parallel(branches=["unused", "quorum"], join="first"),
            quorum=Map(agent="runner", over="[5, 0, -1, 6]", join=2),
            runner=self.runner,
            unused=forever,
            desk=LLM(hands_off_to=["expert"], memory=True),
            expert=LLM(tools=[pay], save_as="seen"),
            meet=lambda ctx, input: input,
            shop=Sequence(steps=["buyer", "stock"]),
            buyer=Function(run=self.buyer, asks=["stock"], tells=["stock"]),
            stock=Entity(agent="shelf", key="'A1'"),
            shelf=lambda ctx, message: message,
            choose=Router(routes=[Route(when="state.plan | length > 9", to="plan")], default="last"),
            last=lambda ctx, input: [input, ctx.state["heard"]],
            state={"seen": StateKey(reduce="append")},
        )

    def work(self, ctx, n):
        self.did["step", ctx.branch, n] += 1
        self.keys.add((ctx.branch, n, ctx.idempotency_key))
        if n < 0:
            raise ValueError("negative")
        return n * 10

    async def hurry(self, ctx, input):
        """Each of its races has one possible winner."""
        stragglers = [ctx.step(forever), ctx.call("unused"), ctx.receive()]
        done, _ = await ctx.wait([*stragglers, ctx.step(self.work, ctx, 7)])
        late, _ = await ctx.wait(stragglers, timeout=0)
        later, _ = await asyncio.wait(stragglers, timeout=0.001)
        ctx.tell("hurry", "given again")
        cancelled = [future.cancel() for future in stragglers]
        message = await ctx.receive()
        ctx.set("hurried", [done[0].result(), len(late), len(later), cancelled, message.data, ctx.patched("new")])

    async def plan(self, ctx, input):
        ctx.emit("planning")
        first, second = await asyncio.gather(ctx.step(self.work, ctx, 1), ctx.step(self.work, ctx, 2))
        try:
            await ctx.step(self.work, ctx, -1)
        except ValueError:
            ctx.set("caught", True)
        return [first, second, 30]

    def check(self, ctx, input):
        ctx.set("seen", "checked").get()
        if input == [200]:
            raise ValueError("never right")
        return ctx.step(self.work, ctx, input[0]).get()

    async def boss(self, ctx, input):
        calls = [ctx.call("lead", 3), ctx.call("pair", 7)]
        ctx.set("seen", "before the merge")
        results = await asyncio.gather(*calls)
        ctx.set("seen", len(ctx.state["seen"]))
        return results

    def double(self, ctx, n):
        return ctx.step(self.work, ctx, n).get()

    async def runner(self, ctx, n):
        if n <= 0:
            await forever()
        ctx.set("seen", f"runner {n}")
        return await ctx.step(self.work, ctx, n)

    async def buyer(self, ctx, input):
        await ctx.tell("stock", "later", after=3600, name="order")
        await ctx.unschedule("stock", "order")
        await ctx.sleep(0)
        return await ctx.ask("stock", input)

    async def talker(self, ctx, input):
        for word in ("one", "two"):
            ctx.tell("listener", word)

    def listener(self, ctx, input):
        ctx.set("heard", [ctx.receive().get().data for _ in range(3)])

    def answer(self, request):
        self.did["model", request.branch, len(request.messages)] += 1
        check_conversation(request.messages)
        last = request.messages[-1]
        if request.agent == "lead":
            return last.text if last.role == "tool" else [call("pair", input=1), call("pair", input=3)]
        if request.agent == "desk":
            return call("transfer_to_expert")
        if request.agent == "expert":
            return call("pay") if len(request.messages) == 3 else f"expert after {len(request.messages)}"
        if request.agent == "clerk":
            return call("pay") if last.role == "user" else f"{request.messages[-3].text} after {len(request.messages)}"
        if len(request.messages) == 1:
            return [call("look", n=int(last.text)), call("look", n=0), call("missing")]
        return "not JSON" if last.role == "tool" else [int(request.messages[2].content[0].text)]

    def see_through(self, run):
        while (result := run.result().get(WAIT)).status == "waiting":
            (wait,) = result.waiting
            (run.approve(wait.id) if wait.kind == "approval" else run.send("three")).get(WAIT)
        return result


def finished_in(log):
    """What the log shows as finished, in the form in which a World notes it."""
    done = set()
    for event in log:
        if event.kind == "tool_returned":
            done.add(("tool", event.branch))
        elif event.kind == "tool_called" and event.tool == "pay":
            done.add(("payment", event.branch))
        elif event.kind == "step_finished":
            done.add(("step", event.branch, -1 if event.error else event.output // 10))
    return done


@pytest.mark.slow
def test_killed_after_each_append_in_turn_a_run_ends_as_an_unbroken_one_does():
    unbroken, store = World(), tellask.open_store("memory")
    with tellask.System(store, {"default": unbroken.model}, _scheduler=shuffled(0)) as system:
        expected = unbroken.see_through(system.start(unbroken.topology, session="s"))
        whole = events(system, "s")
    completed(expected)
    assert set(unbroken.did.values()) == {1}
    # An a2a agent needs a server, and is killed among its own tests.
    assert {"a2a", *(event.type for event in whole if event.kind == "agent_started")} == set(
        tellask.topology.specs.KINDS
    )
    lines = store.read("s", 0, len(whole))
    once = {"emitted", "state_set", "step_finished", "model_replied", "tool_returned", "message_sent", "agent_finished"}
    once |= (of_waits := {"timer_started", "timer_fired", "effect_cancelled", "woken", "patched"})
    assert of_waits < {event.kind for event in whole}

    for count in range(1, len(lines) + 1):
        kinds = Counter(event.kind for event in whole[:count])
        if kinds["entity_asked"] > kinds["entity_answered"]:
            continue  # The store would also hold the ask's row. The crash tests of entities keep those.
        world = World()
        with tellask.System(survivor(lines[:count]), {"default": world.model}, _scheduler=shuffled(count)) as system:
            result = world.see_through(system.resume(world.topology, "s"))
            log = events(system, "s")
        assert (completed(result), result.state, result.unread) == (expected.output, expected.state, []), count
        assert set(world.did.values()) <= {1}, count
        assert not set(world.did) & finished_in(whole[:count]), count
        assert world.keys <= unbroken.keys, count
        replies = sum(event.kind == "model_replied" for event in whole[count:])
        assert len(world.model.requests) == replies, count
        assert Counter((e.kind, e.branch) for e in log if e.kind in once) == Counter(
            (e.kind, e.branch) for e in whole if e.kind in once
        ), count
        check_log(log)


@pytest.mark.parametrize("idempotent", [False, True])
def test_of_a_turns_calls_the_finished_one_stands_and_the_cut_one_runs_again_only_if_it_may(store, idempotent):
    gate, ran = Gate(), []

    def quick() -> str:
        """Finish at once."""
        ran.append("quick")
        return "quick result"

    @tool(idempotent=idempotent)
    async def slow(ctx) -> str:
        """Be in flight at the crash."""
        ran.append(ctx.idempotency_key)
        await gate.wait()
        return "slow result"

    agents = topology(main=LLM(tools=[quick, slow]))
    model = ScriptedModel({"main": [[call("quick"), call("slow")], lambda request: request.messages[-1].text]})
    with tellask.System(store, {"default": model}) as system:
        system.start(agents, session="s")
        wait_for_event(system, "s", "tool_returned")
        gate.reached()
    gate.open()
    with tellask.System(store, {"default": model}) as system:
        assert system.status("s").get(WAIT).status == "interrupted"
        first, second = completed(system.resume(agents, "s").result().get(WAIT)).split("\n")
    assert first == "quick result"
    assert second == "slow result" if idempotent else "outcome is unknown" in second
    assert sorted(Counter(ran).values()) == [1, 1 + idempotent]


def interrupted(store, agents, input=None, kind="emitted", count=1, **options):
    with tellask.System(store) as system:
        system.start(agents, input, session="s", **options)
        wait_for_event(system, "s", kind, count)


def resumed(store, agents, **options):
    with tellask.System(store) as system:
        return system.resume(agents, "s", **options).result().get(WAIT)


def fetch():
    return 1


def other():
    return 2


async def fetches_then_hangs(ctx, input):
    await ctx.step(fetch)
    await ctx.emit("fetched")
    await forever()


async def swallows_errors(ctx, input):
    with pytest.raises(tellask.TellaskError):
        await ctx.step(other)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (
            lambda ctx, _: ctx.step(other).get(),
            "at ordinal 0: the log has step(fetch), but the code now does step(other)",
        ),
        (swallows_errors, "at ordinal 0"),
        (lambda ctx, _: [ctx.step(fetch).get(), ctx.set("k", 1).get().seq], "at ordinal 1: the log has emit()"),
        (lambda ctx, _: ctx.step(fetch).get(), "at ordinal 1: the log has emit(), but the code now does nothing more"),
    ],
)
def test_a_replay_that_departs_from_the_record_fails_naming_the_branch_and_the_ordinal(store, changed, message):
    interrupted(store, topology(main=Sequence(steps=["a"]), a=fetches_then_hangs))
    result = resumed(store, topology(main=Sequence(steps=["a"]), a=Function(run=changed, retry=Retry(backoff=0))))
    assert (result.status, result.error.type) == ("failed", "ReplayError")
    assert f"main/a departs from the log {message}" in result.error.message


def test_resuming_a_departure_lets_the_new_code_go_live(store):
    interrupted(store, topology(main=fetches_then_hangs))
    changed = topology(main=lambda ctx, _: [ctx.step(fetch).get(), ctx.step(other).get()])
    assert resumed(store, changed).status == "failed"
    assert completed(resumed(store, changed)) == [1, 2]


async def echo(ctx, input):
    return input


@pytest.mark.parametrize(
    ("agents", "named"),
    [
        ({"main": Sequence(steps=["b", "a"]), "a": echo, "b": echo}, "'main' no longer fits"),
        ({"main": Sequence(steps=["a"]), "a": echo}, "'main' no longer fits"),
        ({"main": Parallel(branches=["a", "b"]), "a": echo, "b": echo}, "'main' as a sequence"),
        ({"main": Sequence(steps=["a", "b"]), "a": echo, "b": Loop(body="a")}, "'b' as a function"),
        ({"top": Sequence(steps=["a", "b"]), "a": echo, "b": echo}, "began at the agent 'main'"),
    ],
)
def test_a_structure_that_no_longer_fits_is_refused_and_nothing_is_lost(store, agents, named):
    interrupted(store, topology(main=Sequence(steps=["a", "b"]), a=echo, b=fetches_then_hangs), "in")
    with pytest.raises(tellask.Refused, match=named):
        resumed(store, topology(**agents))

    async def b(ctx, input):
        ctx.step(fetch)
        ctx.emit("fetched")
        return input

    assert completed(resumed(store, topology(main=Sequence(steps=["a", "b", "new"]), a=echo, b=b, new=echo))) == "in"


def test_a_map_whose_items_have_changed_does_not_take_the_old_results(store):
    async def item(ctx, n):
        return n if n != 2 or ctx.deps else await fetches_then_hangs(ctx, n)

    interrupted(store, topology(main=Map(agent="a"), a=item), [1, 2])
    changed = topology(main=Map(agent="a", over="input | reverse"), a=item)
    assert "`over` now gives other items" in resumed(store, changed, deps=True).error.message
    assert completed(resumed(store, changed, deps=True)) == [2, 1]


def test_a_prompt_may_be_edited_between_runs(store):
    def look() -> str:
        """Look."""
        return "looked"

    stuck = ScriptedModel({"main": [call("look"), lambda request: forever()]})
    interrupted(
        store, topology(main=LLM(prompt="old", tools=[look])), kind="model_called", count=2, models={"default": stuck}
    )
    model = ScriptedModel({"main": "done"})
    completed(resumed(store, topology(main=LLM(prompt="new", tools=[look])), models={"default": model}))
    assert [[message.text for message in request.messages] for request in model.requests] == [["new", "", "looked"]]


def test_resuming_attaches_to_a_live_run_and_repeats_no_finished_one(system):
    gate, runs = Gate(), []

    async def agent(ctx, input):
        runs.append(await gate.wait())
        return "once"

    agents = topology(main=agent)
    system.start(agents, session="s")
    attached = system.resume(agents, "s")
    gate.open()
    assert completed(attached.result().get(WAIT)) == completed(system.resume(agents, "s").result().get(WAIT)) == "once"
    assert (len(runs), len(events(system, "s"))) == (1, 4)
    with pytest.raises(tellask.UnknownSession):
        system.resume(agents, "nobody").result().get(WAIT)


@pytest.mark.parametrize("when", ["before", "after"], ids=["refused", "reply lost"])
def test_a_store_that_fails_at_any_commit_interrupts_the_run_which_resumes_once_it_is_back(when):
    paid = Counter()

    async def item(ctx, n):
        try:
            await ctx.step(paid.update, [n])
            await ctx.emit(n)
        except Exception:
            return "the agent must not get away with this"
        return n

    agents = topology(main=Map(agent="a", max_concurrency=2), a=Function(run=item, retry=Retry(backoff=0)))
    for healthy in range(1, 100):
        countdown = iter(range(healthy))

        def fill_up(batches):
            if next(countdown, None) is None:  # noqa: B023
                raise OSError(errno.ENOSPC, "No space left on device")

        store = HookedStore(**{when: fill_up})
        with tellask.System(store) as system:
            result = finish(system, agents, [1, 2, 3], session="s")
            if result.status == "completed":
                break
            assert (result.status, result.error.type) == ("interrupted", "StoreError")
            assert "No space left on device" in result.error.message
            store.before = store.after = None
            assert completed(system.resume(agents, "s").result().get(WAIT)) == [1, 2, 3]
            assert sorted(event.data for event in events(system, "s", "emitted")) == [1, 2, 3]
            assert {event.status for event in events(system, "s", "agent_finished")} == {"completed"}
            check_log(events(system, "s"))
    assert 10 < healthy < 99


def test_a_run_or_an_append_that_never_reached_a_failing_store_raises():
    def fail(batches):
        raise tellask.StoreError("the disk is full")

    store = HookedStore(before=fail)
    with tellask.System(store) as system:
        for future in (system.start(topology(main=echo), session="s").result(), system.publish("s", 1)):
            with pytest.raises(tellask.StoreError, match="the disk is full"):
                future.get(WAIT)
        store.before = None
        assert finish(system, topology(main=echo), session="s").seq == 4


def test_the_cause_of_an_interruption_reaches_each_reader_also_when_resuming_fails():
    def fail(batches):
        raise tellask.StoreError("the disk is full")

    async def agent(ctx, input):
        store.before = fail
        await ctx.emit(1)

    store = HookedStore()
    with tellask.System(store) as system:
        for begin in (partial(system.start, session="s"), partial(system.resume, session="s")):
            run = begin(topology(main=agent))
            assert [event.kind for event in run.events()] == ["run_started", "agent_started"]
            assert [run.result().get(WAIT).error.message for _ in range(2)] == ["the disk is full"] * 2
