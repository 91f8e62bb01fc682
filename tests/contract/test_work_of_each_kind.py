"""Work grows with the size and no faster: for each kind of agent, each reducer, and each read of a large value."""

import asyncio
from functools import partial
from itertools import pairwise

import pytest
from support import HookedStore, completed, finish, topology
from support.capped import capped
from support.entities import Handler, entities
from support.work import faster_than_linear

import tellask
from tellask import LLM, Edge, Function, Graph, Loop, Map, Memory, Parallel, Route, Router, Sequence, StateKey
from tellask.testing import ScriptedModel
from tellask.topology.specs import KINDS

TEXT = "x" * 10_000


async def echo(ctx, input):
    return input


def table(size, text=TEXT):
    return {"question": "Why?", "rows": [{"n": n, "text": text} for n in range(size)]}


def names(size, prefix="n"):
    return [f"{prefix}{n}" for n in range(size)]


def run(system, agents, input=None, **options):
    return system.start(agents, input, models={"default": ScriptedModel(lambda request: "ok")}, **options).result()


def each_row(agent, system, size):
    agents = topology(main=Map(agent="a", over="range(input.rows | length)"), a=agent)
    return run(system, agents, table(size), state={"table": table(size)})


async def reads_views(ctx, n):
    return [ctx.task_view["question"], ctx.state_view["table"]["rows"][n]["n"]]


def reads_typed(input: int, task: dict[str, list[dict[str, object]] | str]):
    return f"{task['question']} {task['rows'][input]['n']}"


def rounds(reduce, contribution, until, system, size):
    async def write(ctx, input):
        await ctx.set("all", contribution(ctx.branch))

    loop = Loop(body="a", until=until, max_rounds=size)
    return run(system, topology(main=loop, a=write, state={"all": StateKey(reduce=reduce)}), table(size))


def items(reduce, contribution, system, size):
    async def write(ctx, input):
        await ctx.set("all", contribution(ctx.branch))

    agents = topology(main=Map(agent="a", result="state.all"), a=write, state={"all": StateKey(reduce=reduce)})
    return run(system, agents, [0] * size)


def gathered(old, new):
    old = old or []
    old.append(new)
    return old


def longest(old, new):
    return max(old or "", new, key=len)


def remembering_rounds(system, size):
    writer = LLM(prompt="{{ state.all[-1:] }}", memory=Memory(last_turns=2), result="output * 1000", save_as="all")
    state = {"all": StateKey(reduce="append")}
    return run(system, topology(main=Loop(body="a", max_rounds=size), a=writer, state=state))


def long_sequence(system, size):
    steps = {name: LLM(prompt="{{ task.question }}", save_as=name) for name in names(size)}
    return run(system, topology(main=Sequence(steps=list(steps)), **steps), table(size))


def wide_parallel(system, size):
    branches = {name: LLM(prompt="{{ input.question }}", save_as=name) for name in names(size)}
    return run(system, topology(main=Parallel(branches=list(branches)), **branches), table(size))


def many_routes(system, size):
    routes = [Route(when="not input.question", to="a")] * size
    return run(system, topology(main=Router(routes=routes, default="a"), a=echo), table(size))


def chain_graph(system, size):
    nodes = names(size + 1)
    edges = [Edge(source=a, to=b, when="state.n0 and input.question") for a, b in pairwise(nodes)]
    agents = {name: LLM(prompt="Go on.", save_as=name) for name in nodes}
    return run(system, topology(main=Graph(edges=edges), **agents), table(size))


def graph_of_diamonds(system, size):
    edges = [f"top{n} -> {side}{n} -> top{n + 1}" for n in range(size) for side in "ab"]
    agents = {name: Function(run=echo, save_as="all") for name in names(size, "a") + names(size, "b")}
    agents |= {name: Function(run=echo, result="1", save_as="top") for name in names(size + 1, "top")}
    return run(system, topology(main=Graph(edges=edges), **agents, state={"all": StateKey(reduce="append")}))


def wide_graph(system, size):
    agents = {name: Function(run=echo, save_as="same") for name in names(size)}
    graph = Graph(edges=[f"first -> {name} -> last" for name in agents])
    return run(system, topology(main=graph, first=echo, last=echo, **agents))


def long_template(system, size):
    prompt = "{% for n in range(input.rows | length) %}{{ state.table.rows[n].text | upper }}{% endfor %}"
    return run(system, topology(a=LLM(prompt=prompt)), table(size), state={"table": table(size)})


async def count(ctx, message):
    await ctx.set("n", 1)


def asks_of_one_entity(system, size):
    async def main(ctx, input):
        for _ in range(size):
            await ctx.ask("box")

    box, state = Handler(count, key="input.question"), {"n": StateKey(reduce="sum")}
    return run(system, entities("main", main=Function(run=main, asks=["box"]), box=box, state=state), table(size))


def map_of_entities(system, size):
    each = Map(agent="box", over="range(input.rows | length)")
    return run(system, entities("main", main=each, box=Handler(count, key="task.rows[input].n")), table(size))


async def tells_to_one_entity(system, size):
    async def main(ctx, input):
        await asyncio.gather(*(ctx.tell("box", TEXT, key="a") for _ in range(size)))
        await ctx.ask("box", key="a")

    return await run(system, entities("main", main=Function(run=main, asks=["box"], tells=["box"]), box=Handler(count)))


async def growing_entity(reduce, contribution, system, size):
    async def note(ctx, n):
        await ctx.set("all", contribution(str(n)))
        return len(ctx.state_view["all"])

    async def main(ctx, input):
        for n in range(size):
            await ctx.ask("box", n, key="a")

    state = {"all": StateKey(reduce=reduce)}
    return await run(system, entities("main", main=Function(run=main, asks=["box"]), box=Handler(note), state=state))


REDUCERS = {
    "append": ("append", lambda branch: {"text": TEXT}, "not state.all or state.all[-1].text == state.all | length"),
    "merge": ("merge", lambda branch: {branch: TEXT}, "'end' in state.all or state.all.get('a') or not state.all"),
    "sum": ("sum", len, "state.all == input.question"),
    "last": ("last", lambda branch: TEXT, "state.all == input.question"),
    "own": (longest, lambda branch: TEXT, "not state.all"),
}
SHAPES = {
    "function": {"views": partial(each_row, reads_views)},
    "llm": {
        "template": partial(each_row, LLM(prompt="{{ task.question }} {{ state.table.rows[input].n }}")),
        "function": partial(each_row, LLM(prompt=reads_typed)),
        "long template": long_template,
        "memory": remembering_rounds,
    },
    "sequence": {"long": long_sequence},
    "parallel": {"wide": wide_parallel},
    "map": {name: partial(items, *case[:2]) for name, case in REDUCERS.items()}
    | {"own list": partial(items, gathered, lambda branch: TEXT)},
    "loop": {name: partial(rounds, *case) for name, case in REDUCERS.items()}
    | {"function": partial(rounds, *REDUCERS["append"][:2], lambda state: not state["all"][-1] or not state["all"])},
    "router": {"routes": many_routes},
    "graph": {"chain": chain_graph, "diamonds": graph_of_diamonds, "wide": wide_graph},
    "entity": {"asks": asks_of_one_entity, "keys": map_of_entities, "tells": tells_to_one_entity}
    | {name: partial(growing_entity, *REDUCERS[name][:2]) for name in ("append", "merge")},
}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in SHAPES for name in SHAPES[kind]])
def test_ten_times_the_size_takes_about_ten_times_the_work(kind, name, monkeypatch):
    """The sizes are small and the values large. A read that decodes a whole value each time gives a factor of 25."""
    # Counting is so slow that these times would pass, and a run or an entity would then be read again.
    monkeypatch.setattr("tellask.actors.session.actor.ACTIVE_SECONDS", 3600)
    monkeypatch.setattr("tellask.actors.session.phases.running.IDLE_SECONDS", 3600)
    assert faster_than_linear(SHAPES[kind][name], 6, factor=15, allocations=True) == {}


def test_each_kind_is_counted():
    """A remote agent needs a server, so it is counted beside its other tests."""
    assert {*SHAPES, "a2a"} == set(KINDS)


def output_of(shape, size):
    async def main():
        async with tellask.System("memory") as system:
            return completed(await shape(system, size))

    return asyncio.run(main())


def answers_to_one_question(system, size):
    """Decoding its 5 MB for each row would take minutes."""
    agents = topology(main=Map(agent="a", over="input.rows"), a=LLM(prompt="{{ task.question }} {{ input.n }}"))
    return run(system, agents, table(size, "x" * 1000))


def growing_list(system, size):
    loop = Loop(body="a", until="state.all | length == 5000", max_rounds=2 * size, result="state.all | length")
    state = {"all": StateKey(reduce="append")}
    return run(system, topology(main=loop, a=Function(run=echo, save_as="all"), state=state), ["word"] * 100)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "size", "output"),
    [(answers_to_one_question, 5000, ["ok"] * 5000), (growing_list, 5000, 5000)],
    ids=["map", "loop"],
)
def test_a_large_run_fits_under_a_cap(shape, size, output):
    assert capped(output_of, shape, size) == output


def bytes_stored_by_chain(size):
    store, nodes = HookedStore(), names(size)
    with tellask.System(store) as system:
        completed(finish(system, topology(main=Graph(edges=[" -> ".join(nodes)]), **dict.fromkeys(nodes, echo))))
    return store.bytes_written


def growth_of_storage():
    return bytes_stored_by_chain(1000) / bytes_stored_by_chain(100)


@pytest.mark.slow
def test_a_chain_of_1000_nodes_stores_ten_times_as_much_as_one_of_100():
    assert capped(growth_of_storage) < 11
