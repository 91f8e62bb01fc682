"""The topology whose run release 0.1.0 logged as graph-0.1.0.jsonl. It waits in its last node."""

from tellask import Edge, Function, Graph, Map, StateKey, Topology


async def note(ctx, input):
    await ctx.set("log", f"{ctx.branch.split('/')[1]} by {ctx.deps}")
    if ctx.deps == "old" and ctx.branch.endswith("[0]"):
        raise ValueError("not yet")


async def listen(ctx, input):
    return [(await ctx.receive()).data, ctx.state["log"]]


GRAPH = Topology(
    name="graph",
    state={"log": StateKey(reduce="append")},
    agents={
        "main": Graph(
            edges=[
                "each -> a -> b",
                Edge(source="b", to="skipped", when="false"),
                "skipped -> c",
                "aside -> c -> end",
            ]
        ),
        "each": Map(agent="item", over="[1]", join="settled"),
        **dict.fromkeys(("item", "a", "b", "skipped", "aside", "c"), Function(run=note)),
        "end": Function(run=listen),
    },
)
