"""Messages, approvals, pausing and cancelling."""

import asyncio
import itertools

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
    holds,
    shuffled,
    topology,
    wait_for_event,
)
from support.virtual import virtual_time

import tellask
from tellask import LLM, Function, Map, ModelSpec, Parallel, Sequence, tool
from tellask.testing import ScriptedModel, call


async def listens(ctx, input):
    letter = await ctx.receive()
    return [letter.sender, letter.data]


def listens_on_a_thread(ctx, input):
    letter = ctx.receive().get()
    return [letter.sender, letter.data]


@pytest.mark.parametrize("listener", [listens, listens_on_a_thread])
def test_a_run_in_which_everyone_waits_says_who_waits_and_a_message_wakes_it(system, listener):
    run = system.start(
        topology(main=Parallel(branches=["a", "b", "done"]), a=listener, b=listener, done=lambda ctx, _: 0)
    )
    result = run.result().get(WAIT)
    assert (result.status, sorted((w.kind, w.branch) for w in result.waiting)) == (
        "waiting",
        [("message", "main/a"), ("message", "main/b")],
    )
    for to, cause in (
        (None, "which agent the message is for: a, b"),
        ("main", "cannot take a message"),
        ("typo", "a, b, done"),
    ):
        with pytest.raises(tellask.Refused, match=cause):
            run.send("lost?", to).get(WAIT)
    run.send({"n": 1}, to="b")
    assert [wait.branch for wait in run.result().get(WAIT).waiting] == ["main/a"]
    run.send("for the only one left")
    assert completed(run.result().get(WAIT)) == {"a": [None, "for the only one left"], "b": [None, {"n": 1}], "done": 0}
    with pytest.raises(tellask.Refused, match="has completed"):
        run.send("late", "a").get(WAIT)


@pytest.mark.parametrize("seed", range(10))
def test_agents_that_answer_each_other_are_never_taken_for_waiting(seed):
    async def ping(ctx, input):
        for n in range(20):
            ctx.tell("pong", n)
            assert (await ctx.receive()).data == -n
        ctx.tell("pong", None)

    def pong(ctx, input):
        while (letter := ctx.receive().get()).data is not None:
            ctx.tell(letter.sender, -letter.data)

    agents = topology(
        main=Parallel(branches=["ping", "nest"]),
        nest=Sequence(steps=["pong"]),
        ping=Function(run=ping, tells=["pong"]),
        pong=Function(run=pong, tells=["ping"]),
    )
    with tellask.System("memory", _scheduler=shuffled(seed)) as system:
        result = finish(system, agents)
        assert (result.status, events(system, result.session, "run_suspended")) == ("completed", [])


def test_telling_needs_a_declared_edge(system):
    agents = topology(
        main=Parallel(branches=["a", "b", "c"]),
        a=Function(run=lambda ctx, _: ctx.tell("c", 1), tells=["b"]),
        b=forever,
        c=forever,
    )
    assert finish(system, agents).error.message == "a may not tell 'c': its `tells` names b"


def test_what_nobody_read_is_in_the_result(system):
    async def tells(ctx, input):
        for n in range(3):
            ctx.tell("b", n)

    result = finish(
        system, topology(main=Sequence(steps=["a", "b"]), a=Function(run=tells, tells=["b"]), b=listens), session="s"
    )
    assert completed(result) == ["a", 0]
    for known in (result, system.status("s").get(WAIT)):
        assert [(letter.sender, letter.to, letter.data) for letter in known.unread] == [("a", "b", 1), ("a", "b", 2)]


def test_the_longest_waiter_gets_the_message_also_after_a_restart(store):
    turns = [tellask.Future() for _ in range(4)]
    turns[3].set()

    async def in_reverse(ctx, n):
        await turns[n + 1]
        letter = ctx.receive()
        turns[n].resolve()
        return (await letter).data

    agents = topology(main=Map(agent="a"), a=in_reverse)
    with tellask.System(store) as system:
        assert [wait.branch for wait in finish(system, agents, [0, 1, 2], session="s").waiting] == [
            f"main/a[{n}]" for n in (2, 1, 0)
        ]
    for word in ("first", "second", "third"):
        with tellask.System(store) as system:
            run = system.resume(agents, "s")
            run.send(word)
            result = run.result().get(WAIT)
    assert completed(result) == ["third", "second", "first"]


def test_a_pending_timeout_keeps_the_run_live_and_is_replayed_as_it_fell():
    async def impatient(ctx, input):
        with pytest.raises(TimeoutError):
            await ctx.receive(timeout=3600)
        return (await ctx.receive()).data

    async def main(system):
        run = system.start(topology(main=impatient))
        waited = (await run.result()).status, asyncio.get_running_loop().time()
        run.send("after the timeout")
        timed = await system.start(topology(main=Sequence(steps=["a"], timeout=60), a=listens)).result()
        return waited, (await run.result()).output, timed.error.type

    assert virtual_time(main) == (("waiting", pytest.approx(3600)), "after the timeout", "TimeoutError")


def test_an_agent_that_has_asked_for_a_message_but_works_on_is_not_waiting():
    async def busy(ctx, input):
        letter = ctx.receive()
        await asyncio.sleep(100)
        step = ctx.step(asyncio.sleep, 100, "stepped")
        return [(await letter).data, await step]

    async def main(system):
        run = system.start(topology(main=busy))
        waited = (await run.result()).status, asyncio.get_running_loop().time()
        run.send("hello")
        return waited, (await run.result()).output

    assert virtual_time(main) == (("waiting", pytest.approx(200)), ["hello", "stepped"])


def test_a_map_item_that_waits_gives_up_its_slot_and_queues_for_it_again():
    working, peak = set(), []

    async def item(ctx, n):
        await ctx.receive()
        working.add(n)
        peak.append(len(working))
        await asyncio.sleep(10)
        working.discard(n)

    async def feeder(ctx, input):
        await asyncio.sleep(100)
        for _ in input:
            ctx.tell("item", "go")

    agents = topology(
        main=Parallel(branches=["each", "feeder"]),
        each=Map(agent="item", max_concurrency=2),
        item=item,
        feeder=Function(run=feeder, tells=["item"]),
    )

    async def main(system):
        result = await system.start(agents, list(range(6))).result()
        return result, [event.kind for event in await system.events(result.session)]

    result, kinds = virtual_time(main)
    assert (result.status, max(peak), len(peak)) == ("completed", 2, 6)
    assert kinds[: kinds.index("message_sent")].count("message_awaited") == 6


@pytest.mark.parametrize("moment", ["model call", "commit of the answer"])
def test_a_message_that_arrives_before_an_llm_agent_finishes_gets_a_turn(moment):
    gate = Gate()

    async def answer(request):
        if moment == "model call":
            await gate.wait()
        return f"heard {request.messages[-1].text}"

    store = HookedStore(
        before=lambda batches: moment != "model call" and holds(batches, "model_replied") and gate.block()
    )
    with tellask.System(store, {"default": ScriptedModel(answer)}) as system:
        agents = topology(main=LLM(max_turns=1))
        run = system.start(agents, "the first")
        gate.reached()
        run.send("one more thing")
        # A held store gives no Ack. But commands are served in order, and withdrawing a queued run needs no commit.
        system.start(agents, session=run.session).cancel().get(WAIT)
        gate.open()
        result = run.result().get(WAIT)
    assert (completed(result), result.unread) == ("heard one more thing", [])


def refunds(paid):
    @tool(needs_approval=lambda amount: amount > 10)
    def refund(amount: int) -> str:
        """Refund an amount."""
        paid.append(amount)
        return f"refunded {amount}"

    def answer(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else call("refund", amount=int(last.text))

    agents = topology(
        main=Map(agent="case", max_concurrency=1), case=Sequence(steps=["clerk"]), clerk=LLM(tools=[refund])
    )
    return agents, {"default": ScriptedModel(answer)}


@pytest.mark.parametrize("order", list(itertools.permutations([20, 30, 40])))
def test_each_answer_reaches_its_own_call_in_any_order_across_a_restart(store, order):
    paid = []
    agents, models = refunds(paid)

    def answer(run, amount):
        return (run.deny(ids[amount], "too much") if amount == 40 else run.approve(ids[amount], by="support")).get(WAIT)

    with tellask.System(store, models) as system:
        run = system.start(agents, [20, 5, 30, 40], session="s")
        waits = run.result().get(WAIT).waiting
        assert [(wait.kind, wait.tool, wait.branch) for wait in waits] == [
            ("approval", "refund", f"main/case[{n}]/clerk/refund#1") for n in (0, 2, 3)
        ]
        ids = {wait.args["amount"]: wait.id for wait in waits}
        first = answer(run, order[0])
        assert len(run.result().get(WAIT).waiting) == 2
    with tellask.System(store, models) as system:
        run = system.resume(agents, "s")
        assert [answer(run, amount) for amount in (order[1], order[0], order[2])][1] == first
        result = run.result().get(WAIT)
        assert answer(run, order[0]) == first
        assert {event.by for event in events(system, "s", "approval_decided") if event.approved} == {"support"}
        check_log(events(system, "s"))
    assert completed(result) == ["refunded 20", "refunded 5", "refunded 30", "The call was denied: too much"]
    assert sorted(paid) == [5, 20, 30]
    assert len(models["default"].requests) == 8


def test_a_wrong_or_reversed_answer_is_refused(system):
    agents, models = refunds([])
    run = system.start(agents, [20, 30], models=models)
    first, second = run.result().get(WAIT).waiting
    run.approve(first.id)
    with pytest.raises(tellask.Refused, match="already approved"):
        run.deny(first.id, "changed my mind").get(WAIT)
    with pytest.raises(tellask.Refused, match=f"those that do: {second.id}"):
        run.approve("nonsense").get(WAIT)
    assert run.result().get(WAIT).waiting == [second]


def test_cancelling_a_waiting_run_needs_no_topology_and_leaves_a_valid_conversation(store):
    paid = []
    agents, models = refunds(paid)
    clerk = topology(clerk=agents.agents["clerk"])
    with tellask.System(store, models) as system:
        finish(system, clerk, 20, session="s")
    with tellask.System(store, models) as system:
        system.cancel("s").get(WAIT)
        assert system.resume(clerk, "s").result().get(WAIT).status == "cancelled"
        assert (completed(finish(system, clerk, 5, session="s")), paid) == ("refunded 5", [5])
        check_log(events(system, "s"))
    messages = models["default"].requests[-1].messages
    assert [message.text for message in messages[:4]] == ["20", "", "The call was cancelled before it ran.", "5"]
    check_conversation(messages)


def test_cancel_does_not_wait_behind_queued_work(system):
    gate = Gate()
    run = system.start(topology(main=Map(agent="a", max_concurrency=10), a=gate.wait), [0] * 10_000)
    gate.reached(10)
    run.cancel()
    assert run.result().get(WAIT).status == "cancelled"
    log = events(system, run.session)
    assert sum(event.kind == "agent_started" for event in log) == 11
    check_log(log)


@pytest.mark.parametrize("commits", range(1, 7))
def test_a_cancel_at_any_moment_gives_exactly_one_final_state(commits):
    gate, countdown = Gate(), iter(range(commits, -100, -1))
    store = HookedStore(
        before=lambda batches: (next(countdown) == 1 or holds(batches, "run_finished")) and gate.block()
    )
    with tellask.System(store) as system:
        run = system.start(topology(main=Sequence(steps=["a"]), a=lambda ctx, _: ctx.emit(1).get().seq))
        gate.reached()
        cancels = [run.cancel(), run.cancel()]
        gate.open()
        result = run.result().get(WAIT)
        assert [cancel.get(WAIT) for cancel in cancels] == [None, None]
        assert [event.status for event in events(system, run.session, "run_finished")] == [result.status]
        check_log(events(system, run.session))


def test_pause_lets_started_effects_finish_and_starts_no_new_one(store):
    gate, done = Gate(), []

    async def slow(ctx) -> str:
        """Be in flight when the pause comes, and then use the context."""
        await gate.wait()
        await ctx.emit("from the tool")
        done.append("tool")
        return await ctx.step(str, "slow")

    async def stepper(ctx, input):
        await ctx.step(gate.wait)
        await ctx.emit("after the step")

    async def answer(request):
        if request.agent == "asker":
            await gate.wait()
        done.append(request.branch)
        return call("slow") if request.agent == "user" and len(request.messages) == 1 else "ok"

    agents = topology(
        main=Parallel(branches=["stepper", "user", "each"]),
        stepper=stepper,
        user=LLM(tools=[slow]),
        each=Map(agent="asker", over="range(4)"),
        asker=LLM(model="narrow"),
        models={"narrow": ModelSpec(provider="openai", name="m", max_concurrency=1)},
    )
    with tellask.System(store, {"default": ScriptedModel(answer), "narrow": ScriptedModel(answer)}) as system:
        run = system.start(agents, session="s")
        gate.reached(3)
        run.pause().get(WAIT)
        assert system.status("s").get(WAIT).status == "running"
        gate.open()
        assert (run.result().get(WAIT).status, sorted(done)) == ("paused", ["main/each/asker[0]", "main/user", "tool"])
        assert [event.data for event in events(system, "s", "emitted")] == ["from the tool"]
        with pytest.raises(tellask.Refused, match="is paused"):
            finish(system, agents, session="s")
        completed(system.resume(agents, "s").result().get(WAIT))
        assert (len(done), len(events(system, "s", "step_started"))) == (7, 2)


def test_a_message_to_a_paused_run_is_kept_and_does_not_wake_it(system):
    gate = Gate()
    agents = topology(main=Sequence(steps=["a", "b"]), a=gate.wait, b=listens)
    run = system.start(agents, session="s")
    gate.reached()
    run.pause()
    run.send("kept", to="b")
    assert (run.result().get(WAIT).status, len(run.result().get(WAIT).unread)) == ("paused", 1)
    gate.open()
    assert completed(system.resume(agents, "s").result().get(WAIT)) == [None, "kept"]


@pytest.mark.parametrize(("grace", "finished"), [(60, 1), (5, 0), (0, 0)])
def test_closing_gives_effects_in_flight_their_grace(grace, finished):
    store = tellask.open_store("memory")

    async def agent(ctx, input):
        for _ in range(2):
            await ctx.step(asyncio.sleep, 30)

    async def main(system):
        run = system.start(topology(main=agent), session="s")
        await asyncio.sleep(10)
        await system.close(grace)
        return (await run.result()).status, asyncio.get_running_loop().time()

    assert virtual_time(main, store) == ("interrupted", pytest.approx(min(10 + grace, 30)))
    assert b"".join(store.read("s", 0, 99)).count(b"step_finished") == finished
    assert virtual_time(lambda system: system.resume(topology(main=agent), "s").result(), store).status == "completed"


def test_a_cancel_overtakes_a_pause_that_is_waiting_for_an_effect(system):
    run = system.start(topology(main=lambda ctx, _: ctx.step(forever).get()), session="s")
    wait_for_event(system, "s", "step_started")
    run.pause()
    run.cancel()
    assert run.result().get(WAIT).status == "cancelled"


def test_a_call_that_retry_failed_makes_again_needs_a_new_approval(system):
    paid, failures = [], [ValueError()]
    refunding, models = refunds(paid)

    async def item(ctx, n):
        if failures:
            raise failures.pop()

    agents = topology(
        main=Sequence(steps=["each", "clerk"]),
        each=Map(agent="item", join="settled", result="20"),
        item=item,
        clerk=refunding.agents["clerk"],
    )
    run = system.start(agents, [1], session="s", models=models)
    for payments in ([20], [20, 20]):
        (wait,) = run.result().get(WAIT).waiting
        assert paid == payments[1:]
        run.approve(wait.id)
        assert (completed(run.result().get(WAIT)), paid) == ("refunded 20", payments)
        run = system.resume(agents, "s", models=models, retry_failed=True)


@pytest.mark.parametrize("stop", ["cancel", "pause"])
def test_plain_tools_that_only_queue_for_a_thread_have_not_begun(stop):
    gate, paid = Gate(), []

    def pay() -> None:
        """Pay."""
        paid.append(1)
        gate.block()

    model = ScriptedModel({"main": [[call("pay")] * 40, "done"]})
    with tellask.System("memory", {"default": model}, threads=3) as system:
        run = system.start(topology(main=LLM(tools=[pay], max_concurrency=40)))
        gate.reached(3)
        getattr(run, stop)().get(WAIT)
        if stop == "pause":
            gate.open()
        run.result().get(WAIT)
        assert len(paid) == len(events(system, run.session, "tool_called")) == 3
    gate.open()


def test_a_pause_does_not_time_out_the_agents_that_it_holds_back():
    async def brief(ctx, input):
        await asyncio.sleep(2)
        await ctx.emit("held back")

    async def patient(ctx, input):
        with pytest.raises(TimeoutError):
            await ctx.receive(timeout=5)

    async def long(ctx, input):
        return await ctx.step(asyncio.sleep, 60, "finished")

    agents = topology(main=Parallel(branches=["a", "b", "c"]), a=Function(run=brief, timeout=10), b=long, c=patient)

    async def main(system):
        run = system.start(agents, session="s")
        await asyncio.sleep(1)
        run.pause()
        paused = await run.result()
        kinds = [event.kind for event in await system.events("s")]
        return paused.status, kinds[-2:], (await system.resume(agents, "s").result()).output

    assert virtual_time(main) == ("paused", ["step_finished", "run_suspended"], {"a": None, "b": "finished", "c": None})


def test_cancelling_a_handle_that_waits_its_turn_cancels_the_run_that_it_stands_for(system):
    agents = topology(main=lambda ctx, _: ctx.step(forever).get())
    live = system.start(agents, session="s")
    wait_for_event(system, "s", "step_started")
    first, twin = (system.start(agents, session="s", request_id="r") for _ in range(2))
    twin.cancel()
    live.pause()
    resumed = system.resume(agents, "s")
    resumed.cancel()
    assert [run.result().get(WAIT).status for run in (first, twin, live, resumed)] == ["cancelled"] * 4
    assert len(events(system, "s", "run_started")) == 1


def test_a_cancelled_step_unwinds_before_its_run_ends():
    order = []

    async def step():
        try:
            await forever()
        finally:
            await asyncio.sleep(1)
            order.append("cleaned up")

    async def agent(ctx, input):
        await ctx.step(step)

    async def main(system):
        run = system.start(topology(main=agent))
        await asyncio.sleep(1)
        run.cancel()
        order.append((await run.result()).status)

    virtual_time(main)
    assert order == ["cleaned up", "cancelled"]


def test_gathered_waits_count_as_waiting_once_all_else_has_finished():
    async def agent(ctx, input):
        timed = ctx.receive(timeout=300)
        letters = await asyncio.gather(ctx.receive(), ctx.receive(), asyncio.sleep(100), ctx.step(asyncio.sleep, 50))
        with pytest.raises(TimeoutError):
            await timed
        return [letter.data for letter in letters[:2]]

    async def main(system):
        run = system.start(topology(main=agent))
        waited = len((await run.result()).waiting), asyncio.get_running_loop().time()
        for word in ("one", "two"):
            run.send(word)
            result = await run.result()
        return waited, result.output

    assert virtual_time(main) == ((2, pytest.approx(300)), ["one", "two"])


@pytest.mark.parametrize("agent", [forever, listens], ids=["live", "waiting"])
def test_a_cancel_fails_if_the_end_of_the_run_cannot_be_committed(agent):
    def refuse(batches):
        if holds(batches, "run_finished"):
            raise tellask.StoreError("the disk is full")

    store = HookedStore(before=refuse)
    with tellask.System(store) as system:
        run = system.start(topology(main=agent), session="s")
        (run.accepted() if agent is forever else run.result()).get(WAIT)
        for cancel in [system.cancel("s"), run.cancel()]:
            with pytest.raises(tellask.StoreError, match="the disk is full"):
                cancel.get(WAIT)
        store.before = None
        system.cancel("s").get(WAIT)
        assert store.info("s").status == "cancelled"


def test_a_cancel_is_answered_after_its_commit_and_before_the_next_run_ends():
    gate = Gate()
    store = HookedStore(before=lambda batches: holds(batches, "run_finished") and gate.block())
    with tellask.System(store) as system:
        first, second = (system.start(topology(main=forever), session="s") for _ in range(2))
        cancel = first.cancel()
        gate.reached()
        assert not cancel.done
        gate.open()
        cancel.get(WAIT)
        assert system.status("s").get(WAIT).run == second.accepted().get(WAIT).run


@pytest.mark.parametrize("threaded", [False, True])
def test_an_agent_can_wait_for_the_cancel_of_its_own_run(system, threaded):
    cancel = tellask.Future()

    def ask(ctx):
        system.cancel(ctx.session).pipe(cancel)
        return cancel

    async def awaits(ctx, input):
        await ask(ctx)

    result = finish(system, topology(main=(lambda ctx, _: ask(ctx).get()) if threaded else awaits))
    assert (result.status, cancel.get(WAIT)) == ("cancelled", None)


def test_a_repeated_message_or_decision_gets_its_first_ack_after_the_next_run_has_begun(system):
    @tool(needs_approval=True)
    def pay() -> str:
        """Pay."""
        return "paid"

    model = ScriptedModel(lambda request: "done" if len(request.messages) > 2 else [call("pay")])
    run = system.start(topology(main=LLM(tools=[pay])), "go", session="s", models={"default": model})
    (wait,) = run.result().get(WAIT).waiting
    acks = [run.send("hi", request_id="r").get(WAIT), run.approve(wait.id).get(WAIT)]
    completed(run.result().get(WAIT))
    system.start(topology(main=forever), session="s").accepted().get(WAIT)
    assert [run.send("hi", request_id="r").get(WAIT), run.approve(wait.id).get(WAIT)] == acks
    for late in (run.send("hi"), run.send("hi", request_id="new"), run.deny(wait.id)):
        with pytest.raises(tellask.Refused, match="is over"):
            late.get(WAIT)


def test_retry_failed_is_refused_beside_if_interrupted(system):
    agents = topology(main=lambda ctx, input: input)
    completed(finish(system, agents, session="s"))
    with pytest.raises(tellask.Refused, match=r"`retry_failed` .* `if_interrupted`"):
        system.resume(agents, "s", retry_failed=True, if_interrupted=True)
