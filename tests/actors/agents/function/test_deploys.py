"""New code under a run that is waiting or has failed: `ctx.patched`, and taking over the record."""

import asyncio

import pytest
from support import completed, finish, topology
from support.cold import Cold, after

from tellask import LLM, Function, Map, Retry
from tellask.testing import ScriptedModel, call


class Shop:
    """Its steps note their idempotency keys."""

    def __init__(self):
        self.keys = []

    def did(self):
        return [name for name, _ in self.keys]

    def has_no_key_twice(self):
        return len({key for _, key in self.keys}) == len(self.keys)

    def step(self, ctx, name, fails=False):
        async def work():
            self.keys.append((name, ctx.idempotency_key))
            if fails:
                raise ValueError(name)
            return name

        work.__name__ = name
        return ctx.step(work)

    def code(self, *names):
        """A function that does these in turn. "receive" takes a message, and a name with "!" is a step that fails."""

        async def main(ctx, input):
            results = []
            for name in names:
                if name == "receive":
                    results.append((await ctx.receive()).data)
                else:
                    results.append(await self.step(ctx, name.rstrip("!"), name.endswith("!")))
            return results

        return main


@pytest.fixture
def shop():
    return Shop()


def guarded(shop):
    async def main(ctx, input):
        before = [await shop.step(ctx, "check")] if ctx.patched("check") else []
        rest = await shop.code("charge", "receive")(ctx, input)
        after = [await shop.step(ctx, "thank")] if ctx.patched("thank") else []
        return [*before, *rest, *after, ctx.patched("check"), (await ctx.receive()).data]

    return main


def test_a_patch_is_false_where_the_record_had_gone_past_it_and_true_from_there_on(shop):
    session = Cold(shop.code("charge", "receive"))
    session.start()
    session.deploy(guarded(shop))
    assert session.send("yes").status == "waiting"
    assert completed(session.send("bye")) == ["charge", "yes", "thank", False, "bye"]
    assert ([event.name for event in session.events("patched")], shop.did()) == (["thank"], ["charge", "thank"])


def test_a_new_run_takes_each_patch_and_logs_it_once(shop):
    session = Cold(guarded(shop))
    session.start()
    session.send("yes")
    assert completed(session.send("bye")) == ["check", "charge", "yes", "thank", True, "bye"]
    assert [event.name for event in session.events("patched")] == ["check", "thank"]


def test_the_check_of_a_patch_can_be_taken_out_under_a_run_that_took_it(shop):
    session = Cold(guarded(shop))
    session.start()
    session.deploy(shop.code("check", "charge", "receive"))
    assert completed(session.send("yes")) == ["check", "charge", "yes"]


def test_each_branch_has_its_own_answer_to_a_patch():
    def old(ctx, waits_first):
        if waits_first:
            ctx.receive().get()
        else:
            ctx.emit("past it")
            ctx.receive().get()

    def new(ctx, waits_first):
        if waits_first:
            ctx.receive().get()
        answer = ctx.patched("change")
        if not waits_first:
            old(ctx, waits_first)
        return answer

    session = Cold(Map(agent="item"), item=old)
    session.start([True, False])
    session.deploy(Map(agent="item"), item=new)
    session.send("one")
    assert completed(session.send("two")) == [True, False]


@pytest.mark.parametrize("name", ["", None, 1])
def test_a_patch_needs_a_name(name):
    assert "the name of a change" in Cold(lambda ctx, input: ctx.patched(name)).start().error.message


def test_a_tool_cannot_use_a_patch(system):
    def look(ctx) -> bool:
        """Look."""
        return ctx.patched("change")

    model = ScriptedModel({"main": [call("look"), lambda request: request.messages[-1].text]})
    assert "a tool cannot use ctx.patched" in completed(finish(system, topology(main=LLM(tools=[look])), model=model))


def test_a_takeover_says_first_what_will_run_again_then_uses_new_keys_and_gives_the_message_again(shop):
    session = Cold(shop.code("charge", "receive"))
    session.start()
    session.deploy(shop.code("check", "charge", "receive"))
    error = session.send("yes").error
    assert (error.type, shop.did()) == ("ReplayError", ["charge"])
    assert "main departs from the log at ordinal 0" in error.message
    assert "These will run again" in error.message
    assert "step(charge). Messages that were taken from here on are given again." in error.message
    assert completed(session.resume()) == ["check", "charge", "yes"]
    assert (shop.did(), shop.has_no_key_twice()) == (["charge", "check", "charge"], True)


def test_the_old_code_finds_its_record_whole_after_the_error(shop):
    session = Cold(shop.code("charge", "receive"))
    session.start()
    session.deploy(shop.code("check", "charge", "receive"))
    session.send("yes")
    session.deploy(shop.code("charge", "receive"))
    assert (completed(session.resume()), shop.did()) == (["charge", "yes"], ["charge"])


def test_a_crash_at_any_point_of_a_takeover_keeps_its_keys(shop):
    session = Cold(shop.code("charge", "receive"))
    session.start()
    session.deploy(shop.code("check", "charge", "receive"))
    failed_at = session.send("yes").seq
    session.resume()
    store, keys, log = session.store, set(shop.keys), session.events()
    for event in log[failed_at:-1]:
        session.store = store
        session.kill_after(event.kind, sum(each.kind == event.kind for each in log[: event.seq]))
        if event.kind == "agent_started":  # That attempt may have had the old code, so the error comes again.
            assert session.resume().error.type == "ReplayError"
        assert completed(session.resume()) == ["check", "charge", "yes"], event
        assert set(shop.keys) == keys, event


def test_a_fix_that_would_repeat_a_finished_step_is_stopped_once_to_say_so(shop):
    session = Cold(shop.code("charge", "ship!"))
    session.start()
    session.deploy(shop.code("check", "charge", "ship"))
    message = session.resume().error.message
    assert "had come as far: step(charge)" in message
    assert shop.did() == ["charge", "ship"]
    assert completed(session.resume()) == ["check", "charge", "ship"]
    assert shop.has_no_key_twice()


def test_a_second_change_that_departs_earlier_is_announced_too(shop):
    session = Cold(shop.code("reserve", "charge", "receive"))
    session.start()
    session.deploy(shop.code("reserve", "check", "charge", "receive"))
    assert "step(reserve)" not in session.send("yes").error.message
    session.deploy(shop.code("check", "reserve", "charge", "receive"))
    assert "step(reserve)" in session.resume().error.message
    assert completed(session.resume()) == ["check", "reserve", "charge", "yes"]


def test_an_earlier_error_does_not_cover_steps_that_finished_after_it(shop):
    session = Cold(shop.code("reserve", "receive"))
    session.start()
    session.deploy(shop.code("check", "receive", "charge", "ship!"))
    session.send("yes")
    assert session.resume().error.type == "ValueError"
    session.deploy(shop.code("check", "receive", "pack", "charge", "ship"))
    assert "had come as far: step(charge)" in session.resume().error.message
    assert shop.did().count("charge") == 1


def test_a_fix_that_replaces_the_failed_step_goes_on_at_once_with_a_new_key(shop):
    session = Cold(shop.code("charge", "ship!"))
    session.start()
    session.deploy(shop.code("charge", "post"))
    assert completed(session.resume()) == ["charge", "post"]
    assert (shop.did(), shop.has_no_key_twice()) == (["charge", "ship", "post"], True)


def test_a_failed_step_that_runs_again_keeps_its_key(shop):
    Cold(Function(run=shop.code("ship!"), retry=Retry(attempts=2))).start()
    assert (shop.did(), len(set(shop.keys))) == (["ship", "ship"], 1)


def test_a_key_that_is_read_before_its_step_is_not_the_discarded_effects():
    def code(step):
        async def main(ctx, input):
            return [await ctx.step(step, ctx.idempotency_key), (await ctx.receive()).data]

        return main

    def old(key):
        keys.append(key)

    def new(key):
        keys.append(key)

    session, keys = Cold(code(old)), []
    session.start()
    session.deploy(code(new))
    session.send("yes")
    assert completed(session.resume()) == [None, "yes"]
    assert len(keys) == len(set(keys)) == 2


def test_a_discarded_calls_steps_get_new_keys_and_its_messages_are_given_again(shop):
    def deploy(*before):
        async def main(ctx, input):
            await shop.code(*before)(ctx, input)
            return [await ctx.call("order"), (await ctx.receive()).data]

        session.deploy(Function(run=main, calls=["order"]), order=shop.code("charge", "receive"))

    session = Cold(after)
    deploy()
    session.start()
    session.send("yes", "order")
    deploy("check")
    assert "call('order')" in session.send("bye", "main").error.message
    assert completed(session.resume()) == [["charge", "yes"], "bye"]
    assert (shop.did(), shop.has_no_key_twice()) == (["charge", "check", "charge"], True)


def test_a_timeout_before_the_point_of_a_takeover_is_still_replayed(shop):
    def code(*names):
        async def main(ctx, input):
            done, _ = await asyncio.wait([ctx.step(after, 5)], timeout=1)
            return [len(done), *await shop.code(*names)(ctx, input)]

        return main

    session = Cold(code("charge", "receive"))
    session.start()
    session.deploy(code("check", "receive", "receive"))
    session.send("yes")
    assert session.resume().status == "waiting"
    assert completed(session.send("bye")) == [0, "check", "yes", "bye"]


def test_a_map_whose_items_changed_says_so_first_and_then_starts_over_with_new_keys(shop):
    async def item(ctx, name):
        return await shop.code(name, "receive")(ctx, name)

    session = Cold(Map(agent="item", max_concurrency=1), item=item)
    session.start(["a", "b"])
    session.send("one")
    session.deploy(Map(agent="item", max_concurrency=1, over="input | reverse"), item=item)
    message = session.send("two").error.message
    assert "its 1 finished items, and the finished steps of the others, will run again" in message
    assert shop.did() == ["a", "b"]
    assert completed(session.resume()) == [["b", "one"], ["a", "two"]]
    assert (shop.did(), shop.has_no_key_twice()) == (["a", "b", "b", "a"], True)


@pytest.mark.parametrize(("first_step", "is_announced"), [("charge", True), ("charge!", False)])
def test_a_failed_map_with_new_items_is_stopped_once_if_an_item_had_finished_a_step(shop, first_step, is_announced):
    session = Cold(Map(agent="item"), item=shop.code(first_step, "ship!"))
    session.start([1])
    session.deploy(Map(agent="item", over="[2]"), item=shop.code("charge", "ship"))
    if is_announced:
        assert "`over` now gives other items" in session.resume().error.message
    assert completed(session.resume()) == [["charge", "ship"]]
    assert shop.has_no_key_twice()


def checkout_with(*steps, retry=None):
    """It makes these steps, and then waits for two messages in a call."""

    async def main(ctx, input):
        for step in steps:
            await ctx.step(step, ctx.deps)
        return await ctx.call("confirm")

    async def confirm(ctx, input):
        if retry and "blip" not in ctx.deps:
            ctx.deps.append("blip")
            raise ConnectionError
        return [(await ctx.receive()).data for _ in range(2)]

    return Function(run=main, calls=["confirm"], retry=retry), confirm


def pay(ran):
    ran.append("paid")


def pay_by_card(ran):
    ran.append("paid")


@pytest.mark.parametrize("retry", [None, Retry(backoff=0)])
def test_each_departing_deploy_is_stopped_also_after_a_rollback_or_a_retry(retry):
    (old, confirm), (new, _) = checkout_with(pay, retry=retry), checkout_with(pay_by_card, retry=retry)
    session = Cold(old, confirm=confirm)
    session.deps = []
    session.start()
    for message, status in (("a", "waiting"), ("b", "completed")):
        session.deploy(new, confirm=confirm)
        assert "will run again" in session.send(message).error.message
        session.deploy(old, confirm=confirm)
        assert session.resume().status == status
    assert (session.deps.count("paid"), session.events("discarded")) == (1, [])
