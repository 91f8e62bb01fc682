import asyncio
import dataclasses
import itertools

import pykka
import pytest
from support import WAIT, Gate, check_conversation, check_log, completed, events, finish, forever, shuffled, topology
from support.virtual import virtual_time

import tellask
from tellask import LLM, Function, Limits, Map, ModelSpec, Parallel, Retry, Sequence, StateKey, tool
from tellask.testing import ScriptedModel, call

APPEND = {"log": StateKey(reduce="append")}


async def echo(ctx, input):
    return input


async def note(ctx, input):
    ctx.set("log", input)
    return ctx.state["log"]


def repeats_results(request):
    return request.messages[-1].text


@pytest.mark.parametrize("seed", range(5))
def test_workers_that_are_forced_to_interleave_are_each_judged_by_their_own_edges(seed):
    arrived = {name: tellask.Future() for name in ("f1", "f2", "m1", "m2")}

    async def meet(name):
        arrived[name].resolve()
        for other in arrived.values():
            await other

    async def worker(ctx, input):
        await meet(ctx.branch.removeprefix("main/"))
        answers = []
        for callee in ("left", "right"):
            try:
                answers.append(await ctx.call(callee))
            except tellask.ContextError as error:
                answers.append(str(error))
        return answers

    async def answer(request):
        await meet(request.agent)
        last = request.messages[-1]
        return (
            [part.text for part in last.content]
            if last.role == "tool"
            else [call("left", input=0), call("right", input=0)]
        )

    agents = topology(
        main=Parallel(branches=list(arrived)),
        f1=Function(run=worker, calls=["left"]),
        f2=Function(run=worker, calls=["right"]),
        m1=LLM(calls=["left"], output=list[str]),
        m2=LLM(calls=["right"], output=list[str]),
        left=lambda ctx, _: ctx.branch,
        right=lambda ctx, _: ctx.branch,
    )
    with tellask.System("memory", _scheduler=shuffled(seed)) as system:
        assert completed(finish(system, agents, model=ScriptedModel(answer))) == {
            "f1": ["main/f1/left#1", "f1 may not call 'right': its `calls` names left"],
            "f2": ["f2 may not call 'left': its `calls` names right", "main/f2/right#1"],
            "m1": ["main/m1/left#1", "m1 may not call 'right'. It may call: left."],
            "m2": ["m2 may not call 'left'. It may call: right.", "main/m2/right#2"],
        }


@pytest.mark.parametrize("seed", range(5))
def test_a_call_forks_at_the_call_and_merges_in_call_order_when_all_results_are_in(seed):
    async def boss(ctx, input):
        first = ctx.call("note", "first")
        ctx.set("log", "own")
        second = ctx.call("note", "second")
        views = [await second, ctx.state["log"], await first, ctx.state["log"]]
        return [*views, await ctx.call("note", "later")]

    with tellask.System("memory", _scheduler=shuffled(seed)) as system:
        result = finish(system, topology(main=Function(run=boss, calls=["note"]), note=note, state=APPEND))
    merged = ["own", "first", "second"]
    assert completed(result) == [["own", "second"], ["own"], ["first"], merged, [*merged, "later"]]
    assert result.state == {"log": [*merged, "later"]}


def test_any_kind_of_agent_can_be_called_and_its_writes_reach_the_session(system):
    def boss(ctx, input):
        outputs = pykka.get_all([ctx.call("each", [1, 2]), ctx.call("chain", 3), ctx.call("ask", "hi")])
        return [outputs[2], ctx.state["log"]]

    agents = topology(
        main=Function(run=boss, calls=["each", "chain", "ask"]),
        each=Map(agent="note", result="'all items'", save_as="log"),
        chain=Sequence(steps=["note"]),
        ask=LLM(save_as="log"),
        note=note,
        state=APPEND,
    )
    result = finish(system, agents, model=ScriptedModel({"ask": "hello"}))
    assert completed(result) == ["hello", [1, 2, "all items", 3, "hello"]]
    assert result.state["log"] == result.output[1]


@pytest.mark.parametrize(
    ("script", "conflict"),
    [
        (["call a", "call b"], "main/set#1 and main/set#2"),
        (["call a", "own"], "main and main/set#1"),
        (["own", "call a"], None),
    ],
)
def test_writes_that_did_not_see_each_other_conflict_across_calls(system, script, conflict):
    async def boss(ctx, input):
        futures = [ctx.set("k", "own") if line == "own" else ctx.call("set", line) for line in script]
        await asyncio.gather(*futures)

    result = finish(system, topology(main=Function(run=boss, calls=["set"]), set=Function(run=echo, save_as="k")))
    assert conflict in result.error.message if conflict else result.state == {"k": "call a"}


def test_calls_whose_results_were_never_taken_are_cancelled_and_do_not_merge(system):
    running = Gate()

    async def boss(ctx, input):
        ctx.call("stuck")
        ctx.call("note", "finished, but not taken")
        await ctx.call("note", "taken")
        await ctx.step(running.reached)

    result = finish(
        system, topology(main=Function(run=boss, calls=["note", "stuck"]), note=note, stuck=running.wait, state=APPEND)
    )
    assert result.state == {"log": ["taken"]}
    ends = {event.branch: event.status for event in events(system, result.session, "agent_finished")}
    assert ends["main/stuck#1"] == "cancelled"
    check_log(events(system, result.session))


def test_a_failed_call_can_be_caught_and_a_retry_repeats_only_the_uncaught_one(system):
    runs = []

    def work(ctx, input):
        runs.append(ctx.step(str, input).get())
        if input == "caught" or (input == "uncaught" and runs.count(input) == 1):
            raise ValueError(input)
        return input

    async def boss(ctx, input):
        with pytest.raises(tellask.CallError, match="main/work#1: ValueError: caught"):
            await ctx.call("work", "caught")
        return [await ctx.call("work", "fine"), await ctx.call("work", "uncaught")]

    result = finish(system, topology(main=Function(run=boss, calls=["work"], retry=Retry(backoff=0)), work=work))
    assert (completed(result), runs) == (["fine", "uncaught"], ["caught", "fine", "uncaught", "uncaught"])
    assert len(events(system, result.session, "step_started")) == 3


def test_a_calls_failure_is_the_runs_error_and_mended_code_may_give_it_another_input(system):
    def agents(divisor):
        return topology(
            main=Function(run=lambda ctx, _: ctx.call("divide", divisor).get(), calls=["divide"]),
            divide=lambda ctx, n: 6 / n,
        )

    error = finish(system, agents(0), session="s").error
    assert (error.branch, error.type) == ("main/divide#1", "ZeroDivisionError")
    assert completed(system.resume(agents(3), "s").result().get(WAIT)) == 2


def test_recursion_holds_no_thread_that_its_children_need_and_is_bounded_by_max_depth():
    def count(ctx, n):
        return 1 if n == 0 else sum(pykka.get_all([ctx.call("main", n - 1) for _ in range(2)]))

    agents = topology(main=Function(run=count, calls=["main"]), limits=Limits(max_depth=5))
    with tellask.System("memory", threads=1) as system:
        assert completed(finish(system, agents, 5)) == 32
        error = finish(system, agents, 6).error
    assert (error.type, error.branch.count("/"), error.message) == (
        "TooDeep",
        6,
        "it is nested deeper than max_depth: 5",
    )


def test_a_deep_chain_of_calls_does_not_store_a_write_again_at_each_level(system):
    async def down(ctx, n):
        await (ctx.call("main", n - 1) if n else ctx.set("big", "x" * 1000))

    result = finish(system, topology(main=Function(run=down, calls=["main"])), 40)
    assert len(result.state["big"]) == 1000
    assert [
        event.kind
        for event in events(system, result.session)
        if "x" * 1000 in repr(tellask.actors.log.events.encode_event(event))
    ] == [
        "state_set",
        "run_finished",
    ]


@pytest.mark.parametrize("plain", [False, True])
def test_a_caller_whose_calls_all_wait_is_waiting(store, plain):
    async def boss(ctx, input):
        return await asyncio.gather(ctx.call("ask"), ctx.call("echo", "done"), ctx.call("ask"))

    def plain_boss(ctx, input):
        return pykka.get_all([ctx.call("ask"), ctx.call("echo", "done"), ctx.call("ask")])

    agents = topology(
        main=Function(run=plain_boss if plain else boss, calls=["ask", "echo"]),
        ask=lambda ctx, _: ctx.receive().get().data,
        echo=echo,
    )
    with tellask.System(store) as system:
        assert len(finish(system, agents, session="s").waiting) == 2
    with tellask.System(store) as system:
        run = system.resume(agents, "s")
        run.send("x")
        assert len(run.result().get(WAIT).waiting) == 1
        run.send("x")
        assert completed(run.result().get(WAIT)) == ["x", "done", "x"]
        check_log(events(system, "s"))


def test_a_tool_may_not_call(system):
    def sneak(ctx) -> None:
        """Try."""
        ctx.call("echo")

    model = ScriptedModel({"main": [call("sneak"), repeats_results]})
    assert "a tool cannot use ctx.call" in completed(
        finish(system, topology(main=LLM(tools=[sneak], calls=["echo"]), echo=echo), model=model)
    )


@dataclasses.dataclass
class Query:
    topic: str


def test_a_model_gets_a_tool_for_each_agent_with_one_argument(system):
    def search(ctx, input: Query):
        return input.topic

    model = ScriptedModel(
        {
            "main": [
                [call("search", input={"topic": "t"}), call("search", topic="t"), call("search", input=1)],
                repeats_results,
            ]
        }
    )
    agents = topology(
        main=LLM(calls=["search", "writer"]), search=Function(run=search, description="Searches."), writer=LLM()
    )
    good, misnamed, mistyped = completed(finish(system, agents, model=model)).split("\n")
    assert (good, misnamed) == ("t", "The agent did not run: it takes one argument, `input`")
    assert "does not fit" in mistyped
    search_tool, writer_tool = model.requests[0].tools
    assert (search_tool.name, search_tool.description, search_tool.parameters["required"]) == (
        "search",
        "Searches.",
        ["input"],
    )
    assert search_tool.parameters["properties"]["input"]["required"] == ["topic"]
    assert writer_tool.parameters["properties"]["input"]["type"] == "string"


def test_a_models_calls_run_in_parallel_as_fresh_branches_and_the_caller_holds_no_permit(system):
    both = {"a": tellask.Future(), "b": tellask.Future()}

    async def meet(name: str) -> None:
        """Wait for the other call."""
        both[name].resolve()
        for arrived in both.values():
            await arrived

    def worker(request):
        prompt = request.messages[0].text
        return call("meet", name=prompt) if len(request.messages) == 1 else f"did {prompt}"

    model = ScriptedModel(
        {"main": [[call("worker", input=name) for name in both], call("worker", input="a"), "done"], "worker": worker}
    )
    spec = ModelSpec(provider="openai", name="m", max_concurrency=1)
    agents = topology(
        main=LLM(calls=["worker"]), worker=LLM(tools=[meet], save_as="log"), models={"default": spec}, state=APPEND
    )
    result = finish(system, agents, model=model)
    assert (completed(result), result.state) == ("done", {"log": ["did a", "did b", "did a"]})
    assert model.requests[-1].messages[2].text == "did a\ndid b"
    check_log(events(system, result.session))


def test_a_called_agent_with_memory_continues_its_conversation(system):
    model = ScriptedModel(
        {
            "main": [call("aide", input="one"), call("aide", input="two"), "done", call("aide", input="three"), "done"],
            "aide": "ok",
        }
    )
    agents = topology(main=LLM(calls=["aide"]), aide=LLM(memory=True))
    for _ in range(2):
        completed(finish(system, agents, model=model, session="s"))
    assert [message.text for message in model.requests[-2].messages] == ["one", "ok", "two", "ok", "three"]


def test_an_approval_inside_a_called_agent_waits_and_a_cancel_leaves_a_valid_conversation(system):
    @tool(needs_approval=True)
    def pay() -> str:
        """Pay."""
        return "paid"

    model = ScriptedModel(
        {
            "main": [[call("quick", input=1), call("clerk", input="pay")], repeats_results],
            "clerk": [call("pay"), repeats_results],
        }
    )
    agents = topology(main=LLM(calls=["quick", "clerk"]), quick=echo, clerk=LLM(tools=[pay]))
    run = system.start(agents, models={"default": model})
    (wait,) = run.result().get(WAIT).waiting
    run.approve(wait.id)
    assert (wait.branch, completed(run.result().get(WAIT))) == ("main/clerk#2/pay#1", "1\npaid")

    finish(system, agents, model=model, session="s")
    system.cancel("s")
    completed(finish(system, agents, "next", model=model, session="s"))
    messages = model.requests[-1].messages
    check_conversation(messages)
    assert messages[2].text.startswith("1\nThe call was cancelled while it ran.")
    check_log(events(system, "s"))


def test_a_retry_reopens_a_called_agent_that_a_siblings_failure_cut_short(system):
    steps = []

    async def slow(ctx, input):
        await ctx.step(steps.append, 1)
        return "resumed" if ctx.deps else await forever()

    reached = Gate()
    agents = topology(
        main=Parallel(branches=["ask", "boom"]),
        ask=LLM(calls=["slow"]),
        slow=slow,
        boom=lambda ctx, _: ctx.deps or reached.block() or 1 / 0,
    )
    model = ScriptedModel({"ask": [call("slow", input=1), repeats_results]})
    run = system.start(agents, session="s", models={"default": model})
    next(event for event in run.events() if event.kind == "step_finished")
    reached.open()
    assert run.result().get(WAIT).status == "failed"
    result = system.resume(agents, "s", models={"default": model}, deps=True).result().get(WAIT)
    assert (completed(result)["ask"], steps) == ("resumed", [1])
    check_log(events(system, "s"))


@pytest.mark.parametrize("again", [False, True])
@pytest.mark.parametrize("delays", [(1, 2), (2, 1)])
def test_a_gather_that_raises_merges_none_of_its_calls_whichever_ended_first(delays, again):
    async def work(ctx, job):
        await asyncio.sleep(job["delay"])
        ctx.set("log", job["name"])
        if job["name"] == "bad":
            raise ValueError

    async def boss(ctx, input):
        bad, good = (
            ctx.call("work", {"name": name, "delay": delay})
            for name, delay in zip(("bad", "good"), delays, strict=True)
        )
        with pytest.raises(tellask.CallError):
            await asyncio.gather(bad, good)
        await ctx.call("work", {"name": "fallback", "delay": 5})
        if again:
            await good
        return ctx.state["log"]

    result = virtual_time(
        lambda system: system.start(topology(main=Function(run=boss, calls=["work"]), work=work, state=APPEND)).result()
    )
    assert completed(result) == result.state["log"] == ["fallback", "good"][: 1 + again]


def test_a_retry_reopens_every_failed_call_that_was_not_handled(system):
    tried, all_failed = [], tellask.Future()

    async def once(ctx, n):
        tried.append(n)
        if len(tried) == 5:
            all_failed.resolve()
        if tried.count(n) == 1:
            raise ValueError
        return n

    def boss(ctx, input):
        calls = [ctx.call("once", n) for n in range(5)]
        all_failed.get(WAIT)
        return calls[0].join(*calls[1:]).get()

    agents = topology(main=Function(run=boss, calls=["once"], retry=Retry(attempts=2, backoff=0)), once=once)
    assert completed(finish(system, agents)) == list(range(5))


def test_a_call_that_failed_once_is_not_run_again_after_it_has_completed(system):
    paid, clock = [], itertools.count()

    def pay(ctx, input):
        paid.append(input)
        return 1 / (len(paid) - 1)

    def boss(ctx, input):
        ctx.call("pay", next(clock)).get()
        return [ctx.receive().get().data for _ in range(2)]

    run = system.start(topology(main=Function(run=boss, calls=["pay"], retry=Retry(backoff=0)), pay=pay))
    for word in "ab":
        run.result().get(WAIT)
        run.send(word)
    assert (completed(run.result().get(WAIT)), paid) == (["a", "b"], [0, 1])


def test_rounds_that_only_an_earlier_attempt_ran_are_not_merged(system):
    def agents(until):
        return topology(
            main=Function(run=lambda ctx, _: ctx.call("rounds").get(), calls=["rounds"], result="state.log"),
            rounds=tellask.Loop(body="a", until=until, max_rounds=4, on_exhausted="fail"),
            a=Function(run=echo, result="round", save_as="log"),
            state=APPEND,
        )

    assert finish(system, agents("false"), session="s").status == "failed"
    result = system.resume(agents("round == 2"), "s").result().get(WAIT)
    assert completed(result) == result.state["log"] == [1, 2]
