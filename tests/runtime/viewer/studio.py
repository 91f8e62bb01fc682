"""The topologies that the tests of the served page work with."""

from dataclasses import dataclass

import tellask
from tellask import LLM, Entity, Function, Map, Sequence, Topology
from tellask.testing import ScriptedModel, call

MEMO = "The parcel arrived with a crushed corner, and the customer has sent photographs of it. " * 14


@tellask.tool(needs_approval=True)
def refund(order: str, amount: int, memo: str = "", currency: str = "EUR") -> str:
    """Refund an order."""
    return f"Refunded {amount} {currency} for {order}."


def reply(request):
    """A prompt such as "Refund A-1 A-2" gets a call for each order."""
    last = request.messages[-1]
    if last.role == "tool":
        return last.text
    verb, *orders = last.text.split()
    if verb not in ("Refund", "Explain"):
        return f"That makes {sum(message.role == 'user' for message in request.messages)} from you."
    more = {"memo": MEMO} if verb == "Explain" else {}
    return (
        "The parcel was damaged, so I will refund it.",
        *(call("refund", order=o, amount=40, **more) for o in orders),
    )


async def interview(ctx, input):
    answers = []
    for question in ("Which size?", "Which colour?"):
        await ctx.emit(question)
        answers.append((await ctx.receive()).data)
    return answers


@dataclass
class Order:
    id: int
    items: list[str]


def check(ctx, order: Order):
    return [f"{order.id} {item}" for item in order.items]


def pack(ctx, item):
    return f"packed {item}"


async def count(ctx, change: int):
    if change < 0 and ctx.state.get("level", 0) + change < 0:
        raise ValueError("not enough in stock")
    await ctx.set("level", level := ctx.state.get("level", 0) + change)
    return level


SUPPORT = Topology(name="support", agents={"clerk": LLM(tools=[refund])})
SURVEY = Topology(name="survey", agents={"interview": Function(run=interview)})
ORDERS = Topology(
    name="orders",
    root="main",
    agents={
        "main": Sequence(steps=["check", "each"], description="Checks an order, and packs it"),
        "check": Function(run=check, asks=["stock"], calls=["triage"]),
        "each": Map(agent="pack", join="settled"),
        "pack": Function(run=pack, tells=["stock"]),
        "triage": LLM(hands_off_to=["expert"]),
        "expert": LLM(hands_off_to=["triage"], asks=["desk"]),
        "stock": Entity(agent="count"),
        "count": Function(run=count),
        "desk": Entity(agent="clerk", any_key=True),
        "clerk": LLM(tools=[refund]),
    },
)


def studio(*topologies, model=None, **options):
    system = tellask.System("memory", {"default": model or ScriptedModel(reply)})
    return tellask.App(*topologies or (SUPPORT, SURVEY, ORDERS), system=system, a2a=False, grace=0, **options)
