"""`Context[Deps]` and `Site[Deps]` at run time. What the type checkers make of them is in tests/typed."""

from dataclasses import dataclass

from support import completed, finish, topology

import tellask
from tellask import LLM, Context, Function, Site
from tellask.testing import ScriptedModel, call


@dataclass
class Deps:
    name: str


@dataclass
class Order:
    id: int


def test_an_agent_a_tool_and_a_hook_may_give_their_deps_a_type():
    async def main(ctx: Context[Deps], order: Order):
        return [isinstance(ctx, Context), ctx.deps.name, await ctx.call("clerk", order.id)]

    def look_up(ctx: "Context[Deps]", id: int) -> str:
        """Find an order."""
        return f"{ctx.deps.name} has {id}"

    class Sign:
        def after_tool(self, site: Site[Deps], tool, args, result):
            return f"{result.text}, says {site.deps.name}"

    agents = topology(main=Function(run=main, calls=["clerk"]), clerk=LLM(tools=[look_up]))
    model = ScriptedModel({"clerk": [call("look_up", id=17), lambda request: request.messages[-1].content[0].text]})
    with tellask.System("memory", hooks=[Sign()]) as system:
        result = finish(system, agents, {"id": 17}, model=model, deps=Deps("Ada"))
    assert completed(result) == [True, "Ada", "Ada has 17, says Ada"]
    assert list(model.requests[0].tools[0].parameters["properties"]) == ["id"]
