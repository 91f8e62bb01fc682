"""The agents that the timeline's tests serve."""

import asyncio

import tellask
from tellask.testing import ScriptedModel, call

MARKUP = '</script><!--<script>window.ran = 1</script><img src="x" onerror="window.ran = 1"><b id="bold">&amp;$log'


@tellask.tool(needs_approval=True)
def pay(ctx, account: int) -> str:
    """Pay."""
    ctx.set("paid", account)
    return f"paid {account}"


async def listen(ctx, input):
    if input == "hang":
        await asyncio.Event().wait()
    return [(await ctx.receive()).data for _ in range(input or 0)]


ACCOUNT = 2**63 - 1
SHOP = tellask.Topology(name="shop", agents={"clerk": tellask.LLM(tools=[pay])})
CLERK = ScriptedModel(
    lambda request: last.text if (last := request.messages[-1]).role == "tool" else call("pay", account=ACCOUNT)
)


def app(**options):
    return tellask.App(SHOP, system=tellask.System("memory", {"default": CLERK}), a2a=False, grace=0, **options)
