"""A streaming map goes on after a crash at any event, and from a checkpoint as from its whole log."""

import json
from collections import Counter

import pytest
from stream_support import Results, Rows, streaming
from support import WAIT, HookedStore, check_log, completed, events, finish, survivor
from support.checkpoints import assert_saved_whole

import tellask
from tellask import LLM, Function, Sequence, StateKey
from tellask.actors.log.folds import history as history_module
from tellask.actors.log.folds import saved_run
from tellask.testing import ScriptedModel

ITEMS = 4


class Shop:
    """Each item takes a step, asks a model, and writes to the state. Item 1 fails at its end until it is mended."""

    def __init__(self, every, *, is_mended):
        self.done, self.results, self.is_mended = Counter(), Results(), is_mended
        state = {"seen": StateKey(reduce="append"), "total": StateKey(reduce="sum")}
        agents = {"pay": self.pay, "ask": LLM(), "ship": Function(run=self.ship, save_as="seen")}
        work = Sequence(steps=list(agents))
        keys = {"join": "settled", "max_concurrency": 2, "state": state, "agents": agents}
        self.topology = streaming(work, Rows(ITEMS, every), self.results, **keys)
        self.models = {"default": ScriptedModel(self.answer)}

    async def pay(self, ctx, number):
        await ctx.step(lambda: self.done.update(["step"]))
        await ctx.set("total", number)
        return number

    def answer(self, request):
        self.done["model"] += 1
        return request.messages[-1].text

    async def ship(self, ctx, text):
        if text == "1" and not self.is_mended:
            raise ValueError("no address")
        return text

    def resume(self, system, **options):
        return system.resume(self.topology, "s", models=self.models, **options).result().get(WAIT)


def whole_log(every):
    store, shop = HookedStore(), Shop(every, is_mended=False)
    with tellask.System(store) as system:
        first = finish(system, shop.topology, model=shop.models["default"], session="s")
        shop.is_mended = True
        return first, shop.resume(system, retry_failed=True), shop.results.once, store.read("s", 0, 1000)


@pytest.mark.parametrize("every", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_after_a_crash_at_any_event_nothing_is_lost_or_done_twice(every):
    first, whole, results, lines = whole_log(every)
    assert (completed(whole), whole.state) == ({"items": ITEMS, "failed": 0}, {"seen": list("0231"), "total": 6})
    for count in range(1, len(lines)):
        log, shop = [json.loads(line) for line in lines[:count]], Shop(every, is_mended=count > first.seq)
        with tellask.System(survivor(lines[:count])) as system:
            shop.resume(system)
            shop.is_mended = True
            result = shop.resume(system, retry_failed=True)
            check_log(events(system, "s"))
        kinds, delivered = Counter(e["kind"] for e in log), sum(e.get("count", 0) for e in log)
        assert (completed(result), result.state) == (whole.output, whole.state)
        assert shop.results.once == results[delivered:]
        assert shop.done == +Counter(step=ITEMS - kinds["step_finished"], model=ITEMS - kinds["model_replied"])


def test_a_checkpoint_holds_all_that_the_fold_does():
    assert_saved_whole(whole_log(1)[-1])


def test_a_checkpoint_holds_waits_messages_and_calls():
    @tellask.tool(needs_approval=True)
    def pay() -> str:
        """Pay."""
        return "paid"

    async def work(ctx, number):
        await ctx.tell("work", number)
        await ctx.wait([ctx.receive(), ctx.call("clerk", "pay")], count=2, timeout=3600)

    def answer(request):
        return "done" if len(request.messages) > 1 else tellask.Reply((tellask.ToolCall("c", "pay", "{}"),))

    work = Function(run=work, tells=["work"], calls=["clerk"])
    agents = streaming(work, Rows(2), Results(), agents={"clerk": LLM(tools=[pay])})
    store = HookedStore()
    with tellask.System(store) as system, system.subscribe("s") as subscription:
        run = system.start(agents, session="s", models={"default": ScriptedModel(answer)})
        for event in subscription:
            if event.kind == "approval_requested":
                run.approve(event.id)
            if event.kind == "run_finished":
                break
        completed(run.result().get(WAIT))
    assert_saved_whole(store.read("s", 0, 1000))


@pytest.mark.parametrize("is_stale", [False, True])
def test_resuming_reads_the_log_from_a_checkpoint_that_fits(monkeypatch, is_stale):
    monkeypatch.setattr(history_module, "STREAM_CHECKPOINT_BYTES", 0)
    store, results, broken = HookedStore(), Results(), {7}

    async def work(ctx, number):
        if number == 990:
            await ctx.receive()
        assert number not in broken

    agents = streaming(work, Rows(1000, every=1), results, join="settled", max_concurrency=4)
    with tellask.System(store, cache_seconds=0) as system:
        waiting = finish(system, agents, session="s")
        if is_stale:
            monkeypatch.setattr(saved_run, "SHAPE", saved_run.SHAPE + 1)
        store.events_read, run = 0, system.attach(agents, "s")
        run.send("go").get(WAIT)
        assert completed(run.result().get(WAIT))["failed"] == 1
        broken.clear()
        assert completed(system.resume(agents, "s", retry_failed=True).result().get(WAIT))["failed"] == 0
    assert store.events_read > waiting.seq if is_stale else store.events_read < waiting.seq / 3
    assert [index for index, _ in results.once] == [*range(1000), 7]
