import asyncio
import contextvars
import dataclasses
import threading

import pytest
from support import WAIT, Gate, check_log, completed, events, finish, forever, topology

import tellask
from tellask import LLM, Function, Loop, Map, Parallel, Route, Router, Sequence, StateKey
from tellask.testing import ScriptedModel, call


async def echo(ctx, input):
    return input


def double(ctx, input):
    return input * 2


def boom(ctx, input):
    raise ValueError(f"boom on {input}")


def test_a_sequence_hands_each_step_the_output_of_the_one_before(system):
    result = finish(system, topology(main=Sequence(steps=["a", "b", "a"]), a=double, b=lambda ctx, x: x + 1), 5)
    assert completed(result) == 22
    started = [event.branch for event in events(system, result.session, "agent_started")]
    assert started == ["main", "main/a", "main/b", "main/a#2"]


def test_a_parallel_gives_an_object_in_declared_order_whoever_ends_first(system):
    second_done = tellask.Future()

    async def first(ctx, input):
        await second_done
        return "first"

    async def second(ctx, input):
        second_done.set()
        return "second"

    output = completed(finish(system, topology(main=Parallel(branches=["z", "a"]), z=first, a=second)))
    assert list(output.items()) == [("z", "first"), ("a", "second")]


def test_branches_advance_independently(system):
    next_ran = tellask.Future()
    agents = topology(
        main=Parallel(branches=["chain", "slow"]),
        chain=Sequence(steps=["fast", "next"]),
        fast=echo,
        next=lambda ctx, _: next_ran.set("next ran"),
        slow=lambda ctx, _: next_ran.get(WAIT),
    )
    assert completed(finish(system, agents))["slow"] == "next ran"


@pytest.mark.parametrize(
    ("over", "input", "output"),
    [
        ("input", [1, 2, 3], [2, 4, 6]),
        ("input", [], []),
        ("input.items", {"items": [4]}, [8]),
        ("range(input)", 2, [0, 2]),
    ],
)
def test_a_map_gives_a_list_in_input_order(system, over, input, output):
    assert completed(finish(system, topology(main=Map(agent="a", over=over), a=double), input)) == output


def test_an_item_knows_its_branch_and_the_task(system):
    agents = topology(main=Map(agent="a"), a=lambda ctx, item: [ctx.branch, ctx.task, ctx.session])
    assert completed(finish(system, agents, [7, 8], session="s"))[1] == ["main/a[1]", [7, 8], "s"]


@pytest.mark.parametrize("input", ["text", {"a": 1}, None, 3])
def test_a_map_over_what_is_not_a_list_says_so(system, input):
    result = finish(system, topology(main=Map(agent="a"), a=echo), input)
    assert result.status == "failed"
    assert "a map needs a list" in result.error.message
    assert result.error.traceback is None


def test_a_map_keeps_to_its_concurrency(system):
    result = finish(system, topology(main=Map(agent="a", max_concurrency=3), a=echo), list(range(20)))
    running = peak = 0
    for event in events(system, result.session):
        if event.branch.startswith("main/"):
            running += 1 if event.kind == "agent_started" else -1
            peak = max(peak, running)
    assert (completed(result), peak) == (list(range(20)), 3)


def test_a_map_that_does_not_collect_works_through_state(system):
    agents = topology(
        main=Map(agent="a", collect=False), a=Function(run=echo, save_as="n"), state={"n": StateKey(reduce="sum")}
    )
    result = finish(system, agents, [1, 2, 3])
    assert (completed(result), result.state) == (None, {"n": 6})


def test_a_settled_join_reports_each_branch(system):
    agents = topology(main=Parallel(branches=["good", "bad"], join="settled"), good=double, bad=boom)
    assert completed(finish(system, agents, 2)) == {
        "good": {"status": "completed", "input": 2, "output": 4, "error": None},
        "bad": {"status": "failed", "input": 2, "output": None, "error": "ValueError: boom on 2"},
    }


def test_the_first_failure_cancels_the_rest_and_finished_work_survives(system):
    running, cleaned_up, runs = Gate(), [], []
    mended = False

    def done(ctx, input):
        runs.append("done")
        return "paid for"

    def raises(ctx, input):
        if not mended:
            running.reached()
            next(e for e in system.subscribe("s") if e.kind == "agent_finished")
            raise KeyError("missing")

    async def slow(ctx, input):
        try:
            return "slow" if mended else await running.wait()
        finally:
            cleaned_up.append(True)

    agents = topology(main=Parallel(branches=["done", "raises", "slow"]), done=done, raises=raises, slow=slow)
    result = finish(system, agents, session="s")
    assert (result.status, str(result.error), cleaned_up) == ("failed", "main/raises: KeyError: 'missing'", [True])
    assert 'raise KeyError("missing")' in result.error.traceback
    assert result.error.traceback.count('File "') == 1
    ends = {event.branch: event.status for event in events(system, "s", "agent_finished")}
    assert ends == {"main/done": "completed", "main/raises": "failed", "main/slow": "cancelled", "main": "failed"}

    mended = True
    assert completed(system.resume(agents, "s").result().get(WAIT)) == {
        "done": "paid for",
        "raises": None,
        "slow": "slow",
    }
    assert runs == ["done"]
    check_log(events(system, "s"))


@pytest.mark.parametrize(
    ("options", "output"),
    [
        ({"until": "output > 20"}, 32),
        ({"until": "round == 2"}, 4),
        ({"max_rounds": 3}, 8),
        ({"until": "output > 1", "on_exhausted": "fail", "max_rounds": 1}, 2),
        ({"max_rounds": 2, "result": "[input, output]"}, [1, 4]),
    ],
)
def test_a_loop_feeds_each_round_the_last_output(system, options, output):
    assert completed(finish(system, topology(main=Loop(body="a", **options), a=double), 1)) == output


def test_an_exhausted_loop_can_fail(system):
    result = finish(
        system, topology(main=Loop(body="a", until="false", max_rounds=2, on_exhausted="fail"), a=double), 1
    )
    assert "still false after max_rounds: 2" in result.error.message
    assert [e.branch for e in events(system, result.session, "agent_started")] == ["main", "main/a[1]", "main/a[2]"]


def test_a_body_sees_its_round_and_the_state_of_earlier_rounds(system):
    agents = topology(
        main=Loop(body="a", until="state.seen | length == 3"),
        a=Function(run=echo, result="round", save_as="seen"),
        state={"seen": StateKey(reduce="append")},
    )
    assert finish(system, agents).state == {"seen": [1, 2, 3]}


@pytest.mark.parametrize(("input", "output"), [(100, "big"), (5, "small"), (-1, "other")])
def test_a_router_takes_the_first_route_that_applies(system, input, output):
    routes = [Route(when="input > 10", to="big"), Route(when="input > 0", to="small")]
    named = {name: lambda ctx, _: ctx.branch.removeprefix("main/") for name in ("big", "small", "other")}
    assert completed(finish(system, topology(main=Router(routes=routes, default="other"), **named), input)) == output


def test_a_router_with_no_route_fails(system):
    result = finish(system, topology(main=Router(routes=[Route(when="input", to="a")]), a=echo), False)
    assert "no route" in result.error.message


def test_an_undefined_name_fails_with_the_key_that_used_it(system):
    result = finish(system, topology(main=Function(run=echo, result="state.draft")))
    assert (result.error.branch, result.error.traceback) == ("main", None)
    assert "`result`" in result.error.message
    assert "draft" in result.error.message


@dataclasses.dataclass
class Point:
    x: int
    y: int = 0


def test_an_input_is_decoded_by_its_annotation(system):
    def mirror(ctx, input: list[Point]):
        return [Point(point.y, point.x) for point in input]

    assert completed(finish(system, topology(main=mirror), [{"x": 1}])) == [{"x": 0, "y": 1}]
    assert "$[0].x" in finish(system, topology(main=mirror), [{"x": "one"}]).error.message


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (object(), "type object"),
        ({"a": [float("nan")]}, "nan at ['a'][0]"),
        ({1, 2}, "set"),
        (b"x", "bytes"),
        ("\ud800", "surrogate"),
    ],
)
def test_a_value_that_is_not_json_is_refused_wherever_it_appears(system, value, cause):
    for agent in (lambda ctx, _: value, lambda ctx, _: ctx.emit(value), lambda ctx, _: ctx.set("k", value)):
        error = finish(system, topology(main=agent)).error
        assert (error.type, error.traceback) == ("NotJSON", None)
        assert cause in error.message
    with pytest.raises(tellask.NotJSON):
        system.start(topology(main=echo), value)
    with pytest.raises(tellask.NotJSON):
        system.publish("s", value)


@pytest.mark.parametrize("error", [SystemExit(3), asyncio.CancelledError(), StopIteration(), ValueError("\udcff")])
@pytest.mark.parametrize("plain", [True, False])
def test_whatever_an_agent_raises_fails_only_that_agent(system, error, plain):
    def raises(ctx, input):
        raise error

    async def raises_later(ctx, input):
        raise error

    agents = topology(
        main=Parallel(branches=["bad", "good"], join="settled"), bad=raises if plain else raises_later, good=echo
    )
    assert [branch["status"] for branch in completed(finish(system, agents)).values()] == ["failed", "completed"]


def test_two_plain_tools_meet_while_the_loop_keeps_beating(system):
    barrier, beat = threading.Barrier(2), threading.Event()

    def meet() -> str:
        """Wait for the other call, and then for the loop."""
        barrier.wait(WAIT)
        beat.clear()
        barrier.wait(WAIT)
        assert beat.wait(WAIT)
        met.append(True)
        return "met"

    async def heart(ctx, input):
        while len(met) < 2:
            beat.set()
            await asyncio.sleep(0)

    met = []
    model = ScriptedModel({"a": [[call("meet"), call("meet")], lambda request: request.messages[-1].text]})
    agents = topology(main=Parallel(branches=["a", "heart"]), a=LLM(tools=[meet]), heart=heart)
    assert completed(finish(system, agents, model=model))["a"] == "met\nmet"


def test_braces_in_instructions_and_inputs_arrive_as_typed(system):
    instruction = 'Answer like {"a": {"b": [1]}} and keep ${NAME}.'
    model = ScriptedModel({"main": "ok", "other": "ok"})
    finish(
        system, topology(main=LLM(instruction=instruction, prompt="Read: {{ input }}")), "{{ x }} {% if %}", model=model
    )
    finish(system, topology(other=LLM()), "{{ x }}", model=model)
    assert model.requests[0].instruction == instruction
    assert [request.messages[0].text for request in model.requests] == ["Read: {{ x }} {% if %}", "{{ x }}"]


def test_the_callers_context_variables_and_deps_reach_all_user_code(system):
    tenant = contextvars.ContextVar("tenant")

    def look(ctx) -> str:
        """Say who is asking."""
        return f"{tenant.get()} {ctx.deps.name}"

    async def on_loop(ctx, input):
        return [tenant.get(), await ctx.step(lambda: tenant.get())]

    agents = topology(
        main=Parallel(branches=["a", "b", "c"]), a=lambda ctx, _: look(ctx), b=on_loop, c=LLM(tools=[look])
    )
    model = ScriptedModel({"c": [call("look"), lambda request: f"{request.messages[-1].text} {tenant.get()}"]})
    tenant.set("acme")
    result = finish(system, agents, model=model, deps=threading.current_thread())
    assert completed(result) == {"a": "acme MainThread", "b": ["acme", "acme"], "c": "acme MainThread acme"}


def test_an_agent_that_ignores_its_cancellation_cannot_complete(system):
    gate, refusals = Gate(), []

    async def stubborn(ctx, input):
        try:
            await gate.wait()
        except asyncio.CancelledError:
            with pytest.raises(tellask.Cancelled) as refusal:
                ctx.emit("late")
            refusals.append(refusal)
        return "finished anyway"

    run = system.start(topology(main=Parallel(branches=["a", "b"]), a=stubborn, b=forever))
    gate.reached()
    run.cancel()
    assert (run.result().get(WAIT).status, len(refusals)) == ("cancelled", 1)
    assert {event.status for event in events(system, run.session, "agent_finished")} == {"cancelled"}


def test_nesting_has_a_limit_that_brackets_in_text_do_not_count_toward(system):
    value = ['"[{' * 300]
    for _ in range(199):
        value = {"in": value}
    assert completed(finish(system, topology(main=echo), value)) == value
    with pytest.raises(tellask.NotJSON, match="nested more than 200 deep"):
        system.start(topology(main=echo), [value])


def test_using_the_context_of_an_agent_that_has_ended_fails_the_user(system):
    kept = []
    agents = topology(
        main=Sequence(steps=["a", "b"]), a=lambda ctx, _: kept.append(ctx), b=lambda ctx, _: kept[0].emit(1)
    )
    assert str(finish(system, agents).error).startswith("main/b: Cancelled: main/a has ended")
