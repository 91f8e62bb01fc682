"""Cycles of asks fail with their names, and long waits do not."""

import pytest
from support import WAIT, Gate
from support.entities import Handler, check_logs, entities

import tellask
from tellask import LLM, CallError, Deadlock
from tellask.testing import ScriptedModel, call


async def relay(ctx, keys):
    """Asks the first of these keys to go on with the rest."""
    return await ctx.ask("node", keys[1:], key=keys[0]) if keys else f"reached {ctx.key}"


RING = entities(node=Handler(relay, asks=["node"]))


@pytest.mark.parametrize("keys", ["a", "ba", "bcdea"])
def test_the_ask_that_closes_a_cycle_fails_and_names_it(system, keys):
    ref = system.entity(RING, "node", "a")
    answer = ref.ask(list(keys))
    system.idle().get(WAIT)
    closer = ("a" + keys)[-2]
    cycle = " -> ".join(f"node/{key}" for key in (closer, "a", *keys[:-1]))
    with pytest.raises(CallError, match=f"Deadlock: .*: {cycle}$"):
        answer.get(WAIT)
    assert ref.ask(["b"]).get(WAIT) == "reached b"
    check_logs(system)


def both_at_once(systems):
    gate = Gate()

    async def meet(ctx, other):
        if other is None:
            return "answered"
        await gate.wait()
        try:
            return await ctx.ask("node", None, key=other)
        except Deadlock:
            return "deadlock"

    agents, answers = entities(node=Handler(meet, asks=["node"])), []
    for system, (key, other) in zip(systems, ("ab", "ba"), strict=True):
        answers.append(system.entity(agents, "node", key).ask(other))
        gate.reached()
    gate.open()
    return sorted(answer.get(WAIT) for answer in answers)


def test_of_two_that_ask_each_other_at_once_one_fails(system):
    assert both_at_once([system, system]) == ["answered", "deadlock"]


def test_that_holds_between_two_systems(shared):
    with tellask.System(shared) as one, tellask.System(shared) as other:
        assert both_at_once([one, other]) == ["answered", "deadlock"]


def test_a_long_wait_that_is_no_cycle_never_fails(system, clock):
    async def slow(ctx, keys):
        if not keys:
            await ctx.sleep(86400)
        return await relay(ctx, keys)

    agents = entities(node=Handler(slow, asks=["node"]))
    answers = [system.entity(agents, "node", key).ask(list(path)) for key, path in {"a": "bd", "c": "bd"}.items()]
    system.idle().get(WAIT)
    answers.append(system.entity(agents, "node", "d").ask(["a"]))
    clock.advance(86400 - 1).get(WAIT)
    assert not any(answer.done for answer in answers)
    clock.advance(10 * 86400).get(WAIT)
    assert [answer.get(WAIT) for answer in answers] == ["reached d", "reached d", "reached a"]


def test_an_ask_that_is_not_awaited_is_no_part_of_a_cycle(system):
    gate = Gate()

    async def node(ctx, message):
        if message == "start":
            ctx.ask("node", "back", key="b")
            await gate.wait()
        return await ctx.ask("node", None, key="a") if message == "back" else "answered"

    agents = entities(node=Handler(node, asks=["node"]))
    system.entity(agents, "node", "a").tell("start")
    with system.subscribe(session := system.entity(agents, "node", "b").session) as log:
        next(event for event in log if event.kind == "run_slept")
    gate.open()
    system.idle().get(WAIT)
    assert system.status(session).get(WAIT).output == "answered"


@pytest.mark.parametrize("tool", ["ask_node", "consult"])
def test_a_cycle_through_a_tool_is_found(system, tool):
    async def consult(ctx: tellask.Context, message: str, key: str) -> str:
        """Ask another."""
        return await ctx.ask("node", message, key=key)

    def reply(request):
        last = request.messages[-1]
        if last.role == "tool":
            return last.content[0].content[0].text
        return call(tool, message=last.text[1:] or "?", key=last.text[0])

    agents = entities(node=Handler(LLM(tools=[consult], asks=["node"]), any_key=True))
    system.host(agents, models={"default": ScriptedModel({"on_node": reply})})
    answer = system.entity(agents, "node", "a").ask("ba")
    system.idle().get(WAIT)
    assert "node/b -> node/a -> node/b" in answer.get(WAIT)
    check_logs(system)
