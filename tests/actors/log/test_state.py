import pytest
from support import WAIT, HookedStore, completed, finish, shuffled, topology

import tellask
from tellask import LLM, Function, Loop, Map, Parallel, Sequence, StateKey
from tellask.testing import ScriptedModel, call


def writes(**values):
    async def write(ctx, input):
        for key, value in values.items():
            ctx.set(key, value)

    return write


async def reads(ctx, input):
    return dict(ctx.state)


def test_a_branch_sees_what_came_before_its_fork_and_nothing_of_its_sibling(system):
    d_wrote = tellask.Future()

    async def c(ctx, input):
        await d_wrote
        return dict(ctx.state)

    async def d(ctx, input):
        await ctx.set("d", 4)
        d_wrote.set()

    agents = topology(
        main=Sequence(steps=["ab", "cd"]),
        ab=Parallel(branches=["a", "b"]),
        cd=Parallel(branches=["c", "d"]),
        a=writes(a=1),
        b=writes(b=2),
        c=c,
        d=d,
    )
    result = finish(system, agents)
    assert (completed(result)["c"], result.state) == ({"a": 1, "b": 2}, {"a": 1, "b": 2, "d": 4})


def test_agents_whose_names_share_a_prefix_see_nothing_of_each_other(system):
    both_wrote = {"w1": tellask.Future(), "w10": tellask.Future()}

    async def note(ctx, name: str) -> list[str]:
        """Write, wait for the other agent to write, and look."""
        await ctx.set(name, "secret")
        both_wrote[name].set()
        for wrote in both_wrote.values():
            await wrote
        return list(ctx.state)

    model = ScriptedModel({name: [call("note", name=name), f"I am {name}."] for name in both_wrote})
    workers = {name: LLM(tools=[note], memory=True) for name in both_wrote}
    agents = topology(
        main=Loop(body="both", max_rounds=2, result="0"), both=Parallel(branches=list(workers), result="''"), **workers
    )
    completed(finish(system, agents, "go", model=model))
    for name in workers:
        last = [request for request in model.requests if request.agent == name][-1]
        assert [message.text for message in last.messages[:4]] == ["go", "", f'["{name}"]', f"I am {name}."]
        assert len(last.messages) == 5


def test_a_read_is_a_copy_and_the_mapping_is_read_only(system):
    def meddle(ctx, input):
        value = {"items": [1]}
        ctx.set("k", value)
        value["items"].append("after the write")
        ctx.state["k"]["items"].append("after the read")
        with pytest.raises(TypeError):
            ctx.state["k"] = 1
        return ctx.state["k"]

    result = finish(system, topology(main=meddle))
    result.state["k"]["items"].append("after the run")
    assert completed(result) == result.state["k"] == {"items": [1]}


def test_different_values_for_one_key_fail_the_join_naming_both_branches(system):
    agents = topology(main=Parallel(branches=["a", "inner"]), a=writes(k=1), inner=Sequence(steps=["b"]), b=writes(k=2))
    result = finish(system, agents)
    assert (result.status, result.error.type, result.state) == ("failed", "StateConflict", {})
    assert "main/a and main/inner/b wrote different values to the state key 'k'" in result.error.message


@pytest.mark.parametrize(
    ("a", "b", "conflict"), [({"x": 1, "y": 2}, {"y": 2, "x": 1}, False), (1, True, True), (None, None, False)]
)
def test_values_are_compared_as_json(system, a, b, conflict):
    result = finish(system, topology(main=Parallel(branches=["a", "b"]), a=writes(k=a), b=writes(k=b)))
    assert (result.status == "failed") is conflict


def test_a_write_that_saw_another_replaces_it(system):
    agents = topology(
        main=Sequence(steps=["first", "both"]),
        first=writes(k=1),
        both=Parallel(branches=["changes", "leaves"]),
        changes=writes(k=2),
        leaves=reads,
    )
    result = finish(system, agents)
    assert (completed(result)["leaves"], result.state) == ({"k": 1}, {"k": 2})


@pytest.mark.parametrize(
    ("key", "items", "value"),
    [
        (StateKey(reduce="append"), [1, [2], None], [1, [2], None]),
        (StateKey(reduce="append", default=[0]), [1], [0, 1]),
        (StateKey(reduce="append"), [], []),
        (StateKey(reduce="sum", default=10), [1, 2.5, -3], 10.5),
        (StateKey(reduce="merge"), [{"a": {"x": 1}, "b": 1}, {"a": {"y": 2}}], {"a": {"y": 2}, "b": 1}),
        (StateKey(reduce="last"), [1, 2, 3], 3),
        (StateKey(reduce=lambda old, x: old + x, default=">"), ["a", "b", "c"], ">abc"),
        (StateKey(reduce=lambda old, x: [old, x]), [1], [None, 1]),
    ],
)
def test_a_reducer_folds_each_write_once_in_declared_order(system, key, items, value):
    turns = [tellask.Future() for _ in range(len(items) + 1)]
    turns[-1].set()

    async def in_reverse(ctx, index):
        await turns[index + 1]
        await ctx.set("k", items[index])
        turns[index].set()

    agents = topology(
        main=Sequence(steps=["each"]),
        each=Map(agent="nest"),
        nest=Sequence(steps=["a"]),
        a=in_reverse,
        state={"k": key},
    )
    assert finish(system, agents, list(range(len(items)))).state == {"k": value}


@pytest.mark.parametrize(
    ("reduce", "value", "cause"), [("sum", "3", "a number"), ("sum", True, "a number"), ("merge", [], "an object")]
)
def test_a_value_that_does_not_fit_its_reducer_fails_the_writer(system, reduce, value, cause):
    for writer in (writes(k=value), Function(run=lambda ctx, _: value, save_as="k")):
        error = finish(
            system, topology(main=Sequence(steps=["a"]), a=writer, state={"k": StateKey(reduce=reduce)})
        ).error
        assert (error.type, error.branch) == ("StateError", "main/a")
        assert cause in error.message


def test_a_given_state_that_does_not_fit_its_reducer_is_refused(system):
    with pytest.raises(tellask.StateError, match="needs a list"):
        finish(system, topology(main=reads, state={"k": StateKey(reduce="append")}), state={"k": 3})


def add(ctx, n: int) -> None:
    """Add a number."""
    ctx.set("numbers", n)


def test_three_tool_calls_of_one_turn_all_arrive_through_a_reducer(system):
    model = ScriptedModel({"main": [[call("add", n=n) for n in (3, 1, 2)], "done"]})
    agents = topology(main=LLM(tools=[add], result="state.numbers"), state={"numbers": StateKey(reduce="append")})
    result = finish(system, agents, model=model)
    assert completed(result) == result.state["numbers"] == [3, 1, 2]


def test_three_tool_calls_of_one_turn_conflict_without_a_reducer(system):
    model = ScriptedModel({"main": [[call("add", n=n) for n in (3, 1, 2)], "done"]})
    error = finish(system, topology(main=LLM(tools=[add])), model=model).error
    assert error.type == "StateConflict"
    assert "main/add#1 and main/add#2" in error.message


def test_the_writes_of_a_failed_branch_or_tool_are_not_merged(system):
    def fails(ctx, input: int = 0) -> None:
        """Write, and then fail."""
        ctx.set("lost", 1).get()
        raise ValueError

    agents = topology(
        main=Parallel(branches=["a", "b", "c"], join="settled"), a=fails, b=writes(kept=1), c=LLM(tools=[fails])
    )
    assert finish(system, agents, 0, model=ScriptedModel({"c": [call("fails"), "ok"]})).state == {"kept": 1}


def test_the_next_run_starts_from_the_last_completed_state_less_its_run_keys(store):
    async def count(ctx, input):
        for key in ("total", "here"):
            ctx.set(key, 1)
        ctx.set("list", input)
        ctx.set("table", {"last": input, input: True})
        if input == "fail":
            raise ValueError

    keys = {"total": StateKey(reduce="sum"), "here": StateKey(reduce="sum", scope="run")}
    agents = topology(main=count, state=keys | {"list": StateKey(reduce="append"), "table": StateKey(reduce="merge")})
    for input, state in (("a", {"given": 1}), ("fail", {"given": 2}), ("b", None), ("c", {"total": 10})):
        with tellask.System(store) as system:
            result = finish(system, agents, input, session="s", state=state)
    table = {"last": "c", "a": True, "b": True, "c": True}
    assert result.state == {"total": 11, "here": 1, "list": ["a", "b", "c"], "table": table, "given": 1}


def test_a_long_loop_keeps_every_write(system):
    agents = topology(
        main=Loop(body="a", max_rounds=60), a=lambda ctx, n: ctx.set(f"k{len(ctx.state)}", 1).get().seq * 0
    )
    assert list(finish(system, agents).state) == [f"k{n}" for n in range(60)]


@pytest.mark.slow
def test_the_same_answers_give_the_same_output_state_and_prompts_under_every_schedule():
    def run_under(seed):
        model = ScriptedModel(
            lambda request: (
                "seen"
                if request.messages[-1].role == "tool"
                else [call("add", n=len(request.branch) + n) for n in range(3)]
            )
        )
        agents = topology(
            main=Loop(body="each", max_rounds=2),
            each=Map(agent="both", over="range(4)", max_concurrency=3),
            both=Parallel(branches=["ask", "tally"]),
            ask=LLM(instruction="So far {{ state.numbers }}", tools=[add], memory=True),
            tally=Function(run=reads, result="input", save_as="numbers"),
            state={"numbers": StateKey(reduce="append")},
        )
        with tellask.System("memory", _scheduler=shuffled(seed)) as system:
            results = [finish(system, agents, model=model, session="s") for _ in range(2)]
            order = [event.branch for event in system.events("s").get(WAIT)]
        prompts = sorted(model.requests, key=lambda request: (request.branch, len(request.messages)))
        return ([(completed(result), result.state) for result in results], prompts), order

    outcomes, orders = zip(*map(run_under, range(8)), strict=True)
    assert all(outcome == outcomes[0] for outcome in outcomes)
    assert len(set(map(tuple, orders))) == 8


def stored(agents, inputs):
    store = HookedStore()
    with tellask.System(store) as system:
        for input in inputs:
            completed(finish(system, agents, input, session="s"))
    return store.bytes_written


def test_nesting_does_not_store_an_output_again_for_each_level():
    def nested(depth):
        levels = {f"s{n}": Sequence(steps=[f"s{n + 1}"]) for n in range(depth)}
        return topology(**levels, **{f"s{depth}": Function(run=lambda ctx, _: "x" * 100_000, save_as="big")})

    assert stored(nested(12), [None]) < stored(nested(1), [None]) * 1.05


@pytest.mark.slow
def test_state_that_grows_over_many_runs_is_stored_in_linear_space():
    agents = topology(main=Function(run=lambda ctx, x: x, save_as="all"), state={"all": StateKey(reduce="append")})
    assert stored(agents, ["x" * 500] * 200) < stored(agents, ["x" * 500] * 20) * 11
