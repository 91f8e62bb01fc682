import asyncio

import pytest
from support import WAIT, Gate, check_log, completed, events, finish, forever, shuffled, topology
from support.virtual import virtual_time

import tellask
from tellask import LLM, Edge, Function, Graph, Map, Parallel, Sequence, StateKey
from tellask.testing import ScriptedModel

APPEND = {"log": StateKey(reduce="append")}


async def node(ctx, input):
    """Notes its name, and gives what it was given and what it saw."""
    seen = ctx.state["log"]
    ctx.set("log", ctx.branch.rpartition("/")[2])
    return {"input": input, "saw": seen}


def graph(*edges, **agents):
    ends = [edge.split(" -> ") if isinstance(edge, str) else (edge.source, edge.to) for edge in edges]
    return topology(main=Graph(edges=edges), **{name: node for names in ends for name in names} | agents, state=APPEND)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("input", "taken", "log"),
    [
        ("both", ["short", "long2"], ["start", "short", "long1", "long2"]),
        ("short", ["short"], ["start", "short"]),
    ],
)
def test_paths_of_two_and_three_steps_meet_once_also_when_one_is_skipped(seed, input, taken, log):
    long = Edge(source="start", to="long1", when="input == 'both' and output.input == input and state.log == ['start']")
    with tellask.System("memory", _scheduler=shuffled(seed)) as system:
        result = finish(
            system, graph("start -> short", long, "long1 -> long2", "short -> meet", "long2 -> meet"), input
        )
        skipped = [name for event in events(system, result.session, "skipped") for name in event.agents]
        check_log(events(system, result.session))
    meet = completed(result)
    assert (list(meet["input"]), meet["saw"], result.state["log"]) == (taken, log, [*log, "meet"])
    assert skipped == [name for name in ("long1", "long2") if name not in log]
    assert meet["input"]["short"] == {"input": {"input": input, "saw": []}, "saw": ["start"]}


def test_a_node_sees_only_its_ancestors_and_starts_without_waiting_for_others(system):
    c_ran = tellask.Future()

    async def waits_for_c(ctx, input):
        await c_ran
        return await node(ctx, input)

    async def c(ctx, input):
        await ctx.set("log", "c")
        c_ran.set()

    output = completed(finish(system, graph("a -> b -> c", "x -> y", "a -> y", x=waits_for_c, c=c), "in"))
    assert (list(output), output["y"]["saw"], output["y"]["input"]["x"]) == (
        ["c", "y"],
        ["a", "x"],
        {"input": "in", "saw": []},
    )


def test_a_graph_with_a_step_that_cannot_run_never_reports_success(system):
    failed = finish(system, graph("a -> b -> d", "a -> c -> d", b=lambda ctx, _: 1 / 0))
    assert (failed.status, failed.error.branch) == ("failed", "main/b")
    waiting = finish(system, graph("a -> b -> d", "a -> c -> d", b=lambda ctx, _: ctx.receive().get()))
    assert waiting.status == "waiting"
    undefined = finish(system, graph(Edge(source="a", to="b", when="output.missing")))
    assert (undefined.status, undefined.error.type) == ("failed", "TemplateError")


def test_a_graph_whose_ends_were_all_skipped_has_no_output(system):
    never = {"source": "a", "when": "false"}
    assert completed(finish(system, graph(Edge(to="b", **never)))) is None
    assert completed(finish(system, graph(Edge(to="b", **never), Edge(to="c", **never)))) == {}


@pytest.mark.parametrize(
    ("edges", "values", "outcome"),
    [
        (["a -> b -> d", "a -> c -> d"], {"a": 1, "b": 2}, 2),
        (["a -> b -> d", "a -> c -> d"], {"a": 1, "b": 2, "c": 2}, 2),
        (["a -> b -> d", "a -> c -> d"], {"b": 2, "c": 3, "d": 4}, "main/b and main/c"),
        (["a -> b", "a -> c"], {"b": 2, "c": 3}, "main/b and main/c"),
    ],
)
def test_nodes_conflict_unless_one_is_an_ancestor_of_the_other(system, edges, values, outcome):
    writers = {name: Function(run=lambda ctx, _, value=value: value, save_as="k") for name, value in values.items()}
    result = finish(system, graph(*edges, **writers))
    assert result.state["k"] == outcome if isinstance(outcome, int) else outcome in result.error.message


def test_retry_failed_reruns_a_nodes_descendants_and_no_other_node(system):
    runs = []

    def counted(ctx, input):
        runs.append(ctx.branch.split("/")[1])
        if ctx.branch.endswith("[0]") and not ctx.deps:
            raise ValueError

    each = Map(agent="item", over="[1]", join="settled")
    edges = ["each -> after -> later", Edge(source="later", to="skipped", when="false"), "skipped -> last"]
    nodes = dict.fromkeys(("item", "after", "later", "last", "aside", "end"), counted)
    agents = graph(*edges, "aside -> end -> last", each=each, **nodes)
    finish(system, agents, session="s")
    runs.clear()
    completed(system.resume(agents, "s", deps=True, retry_failed=True).result().get(WAIT))
    assert runs == ["each", "after", "later", "last"]


async def racer(ctx, seconds):
    """Ends after that long, and fails if the number is negative."""
    ctx.set("log", seconds)
    await asyncio.sleep(abs(seconds))
    if seconds < 0:
        raise ValueError(seconds)
    return seconds


@pytest.mark.parametrize(
    ("options", "items", "output", "winners"),
    [
        ({"join": "first"}, [30, -1, 10, 20], 10, [10]),
        ({"join": 2}, [20, -1, 30, 10], [20, 10], [20, 10]),
        ({"join": 1}, [20, 10], [10], [10]),
        ({"join": 2, "max_concurrency": 1}, [-5, 30, 20, 1], [30, 20], [30, 20]),
        ({"join": "first"}, [5, 5, 5], 5, [5]),
    ],
)
def test_a_race_gives_its_winners_and_the_losers_do_not_merge(options, items, output, winners):
    async def main(system):
        result = await system.start(topology(main=Map(agent="a", **options), a=racer, state=APPEND), items).result()
        check_log(await system.events(result.session))
        return result

    result = virtual_time(main)
    assert (completed(result), result.state) == (output, {"log": winners})


@pytest.mark.parametrize(
    ("options", "items", "cause"),
    [
        ({"join": "first"}, [-1, -2], "2 of 2 failed, and 1 must succeed; the last was main/a[1]: ValueError: -2"),
        ({"join": 3}, [1, -2, -3, 1000], "2 of 4 failed, and 3 must succeed"),
        ({"join": 1, "max_failures": 1}, [-1, -2, 1000], "2 items failed, and max_failures is 1"),
        ({"join": 3}, [1, 2], "`join: 3` needs 3 to succeed, but it has only 2"),
        ({"join": "first"}, [], "has only 0"),
    ],
)
def test_a_race_fails_as_soon_as_it_cannot_be_won(options, items, cause):
    async def main(system):
        result = await system.start(topology(main=Map(agent="a", **options), a=racer, state=APPEND), items).result()
        return result.error.message, asyncio.get_running_loop().time()

    message, seconds = virtual_time(main)
    assert cause in message
    assert seconds < 10


@pytest.mark.parametrize(("join", "output"), [("first", "b"), (2, {"b": "b", "c": "c"})])
def test_a_parallels_winners_are_shaped_as_all_and_a_losers_wait_ends(system, join, output):
    async def c(ctx, input):
        return "c" if join == 2 else await forever()

    agents = topology(
        main=Parallel(branches=["a", "b", "c"], join=join),
        a=lambda ctx, _: ctx.receive().get(),
        b=lambda ctx, _: "b",
        c=c,
    )
    result = finish(system, agents)
    assert (completed(result), result.waiting) == (output, [])


def test_replay_obeys_the_logged_winner_though_a_loser_had_finished_too(store):
    gate = Gate()

    async def answer(request):
        await gate.wait()
        return request.agent

    async def after(ctx, input):
        await ctx.receive()
        return input

    model = ScriptedModel(answer)
    racers = {name: LLM(memory=True, save_as="log") for name in "abc"}
    agents = topology(
        main=Sequence(steps=["race", "after"]),
        race=Parallel(branches=list(racers), join="first"),
        after=after,
        **racers,
        state=APPEND,
    )
    with tellask.System(store, {"default": model}, _scheduler=shuffled(3)) as system:
        run = system.start(agents, session="s")
        gate.reached(3)
        gate.open()
        run.result().get(WAIT)
        (joined,) = events(system, "s", "joined")
    winner = "abc"[joined.winners[0]]
    for seed in range(5):
        with tellask.System(store, {"default": model}, _scheduler=shuffled(seed)) as system:
            run = system.resume(agents, system.fork("s").get(WAIT), retry_failed=True)
            run.send("go")
            result = run.result().get(WAIT)
            assert (completed(result), result.state) == (winner, {"log": [winner]})
            model.requests.clear()
            finish(system, topology(main=Parallel(branches=list(racers)), **racers, state=APPEND), session=run.session)
            assert [request.agent for request in model.requests if len(request.messages) > 1] == [winner]


def test_a_quorum_keeps_the_place_of_one_that_succeeded_before_a_wait(system):
    async def listen(ctx, input):
        return (await ctx.receive()).data

    agents = topology(
        main=Parallel(branches=["a", "b", "c"], join=2),
        a=Sequence(steps=["step"] * 20),
        step=lambda ctx, _: "a",
        b=listen,
        c=listen,
    )
    finish(system, agents, session="s")
    run = system.resume(agents, "s")
    for name in "bc":
        run.send(name, name)
    output = completed(run.result().get(WAIT))
    assert (output["a"], len(output)) == ("a", 2)
