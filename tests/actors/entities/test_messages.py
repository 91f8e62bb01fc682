"""Telling and asking entities, from outside and from runs."""

import asyncio
import dataclasses

import pytest
from support import WAIT, Gate, HookedStore, completed, events, finish
from support.entities import Handler, check_logs, collect, entities, seen

import tellask
from tellask import LLM, CallError, Function, MailboxFull, Map, Refused, Retry, StateKey
from tellask.testing import ScriptedModel, call

BOX = entities(box=Handler(collect))
AT_ONCE = Retry(attempts=2, backoff=0)


def test_each_key_has_its_own_state_and_takes_its_messages_in_order(system):
    a, b = system.entity(BOX, "box", "a"), system.entity(BOX, "box", 7)
    assert a.state().get(WAIT) == {}
    acks = [a.tell(n) for n in range(150)]
    assert (a.ask("last").get(WAIT), b.ask("only").get(WAIT)) == (151, 1)
    assert len({ack.get(WAIT).seq for ack in acks}) == 150
    assert (seen(system, a), seen(system, b), b.key) == ([*range(150), "last"], ["only"], "7")
    assert [(each.key, each.pending, each.busy) for each in system.entities(BOX).get(WAIT)] == [
        ("7", 0, False),
        ("a", 0, False),
    ]
    check_logs(system)


def test_messages_outlive_the_system_that_took_them(store):
    gate = Gate()

    async def slow(ctx, message):
        await gate.wait()
        return await collect(ctx, message)

    agents = entities(box=Handler(slow))
    with tellask.System(store) as system:
        for ack in [system.entity(agents, "box", "a").tell(n) for n in range(5)]:
            ack.get(WAIT)
        gate.reached()
    gate.open()
    with tellask.System(store) as system:
        assert seen(system, system.entity(agents, "box", "a")) == [0, 1, 2, 3, 4]


def test_state_has_the_defaults_and_never_queues(system):
    gate = Gate()

    async def add(ctx, n):
        await ctx.set("total", n)
        await ctx.set("scratch", n)
        if n == 5:
            await gate.wait()

    state = {"total": StateKey(reduce="sum", default=10), "scratch": StateKey(scope="run")}
    ref = system.entity(entities(box=Handler(add), state=state), "box", "a")
    assert ref.state().get(WAIT) == {"total": 10}
    ref.ask(1).get(WAIT)
    ref.tell(5)
    gate.reached()
    assert ref.state().get(WAIT) == {"total": 11}


def test_a_failed_message_changes_no_state_and_frees_the_entity(system):
    ref = system.entity(BOX, "box", "a")
    with pytest.raises(CallError, match="ValueError: it went off"):
        ref.ask("boom").get(WAIT)
    ref.tell("boom")
    assert ref.ask("fine").get(WAIT) == 1
    (failed,) = ref.failed().get(WAIT)
    assert (failed.data, failed.error.type, failed.failures) == ("boom", "ValueError", 1)
    assert (ref.discard(failed.id).get(WAIT), ref.discard(failed.id).get(WAIT)) == (True, False)
    with pytest.raises(Refused, match="no failed message"):
        ref.resend(failed.id).get(WAIT)


@pytest.mark.parametrize("how", ["retry", "resend", "asked again"])
def test_nothing_that_a_failed_attempt_has_sent_is_repeated(system, how):
    keys, answers = [], []

    async def order(ctx, message):
        await ctx.step(keys.append, ctx.idempotency_key)
        await ctx.tell("box", "told", key="a")
        answers.append(await ctx.ask("box", "asked", key="a"))
        if len(answers) == 1:
            raise ValueError("not yet")

    async def main(ctx, input):
        await ctx.ask("order", key="1")

    handler = Handler(order, asks=["box"], tells=["box"], retry=AT_ONCE if how == "retry" else None)
    agents = entities(
        "main", main=Function(run=main, asks=["order"], retry=AT_ONCE), order=handler, box=Handler(collect)
    )
    ref = system.entity(agents, "order", "1")
    if how == "asked again":
        completed(finish(system, agents))
    else:
        ref.tell()
        system.idle().get(WAIT)
        for failed in ref.failed().get(WAIT):
            ref.resend(failed.id)
    assert seen(system, system.entity(agents, "box", "a")) == ["told", "asked"]
    assert (answers, len(set(keys)), ref.failed().get(WAIT)) == ([2, 2], 1, [])
    check_logs(system)


def test_what_was_told_about_a_failure_does_not_hide_the_news_of_success(system):
    tries = []

    def charge():
        tries.append(1)
        if len(tries) < 3:
            raise ValueError("declined")

    async def main(ctx, input):
        try:
            await ctx.step(charge)
        except ValueError:
            await ctx.tell("box", "declined", key="a")
            raise
        await ctx.tell("box", "paid", key="a")

    agents = entities("main", main=Function(run=main, tells=["box"], retry=Retry(backoff=0)), box=Handler(collect))
    completed(finish(system, agents))
    assert seen(system, system.entity(agents, "box", "a")) == ["declined", "paid"]


def test_a_repeated_request_id_gives_the_first_ack_or_answer(store):
    results = []
    for _ in range(2):
        with tellask.System(store) as system:
            ref = system.entity(BOX, "box", "a")
            calls = [ref.tell(1, request_id="t"), ref.tell(1, request_id="t"), ref.ask(2, request_id="q")]
            results += [[each.get(WAIT) for each in (*calls, ref.ask(2, request_id="q"))]]
            with pytest.raises(CallError):
                ref.ask("boom", request_id="b").get(WAIT)
            assert (seen(system, ref), len(events(system, ref.session, "run_started"))) == ([1, 2], 3)
    assert results == [[results[0][0], results[0][0], 2, 2]] * 2


def test_a_run_asks_many_entities_at_once_from_a_thread_or_a_coroutine(system):
    async def fans_out(ctx, count):
        return await asyncio.gather(*(ctx.ask("box", n, key=n % 3) for n in range(count)))

    def plain(ctx, count):
        return [future.get() for future in [ctx.ask("box", n, key=f"p{n % 3}") for n in range(count)]]

    for run in (fans_out, plain):
        agents = entities("main", main=Function(run=run, asks=["box"]), box=Handler(collect))
        assert completed(finish(system, agents, 9)) == [1, 1, 1, 2, 2, 2, 3, 3, 3]
    check_logs(system)


def test_an_entity_with_a_key_stands_where_an_agent_can(system):
    agents = entities("main", main=Map(agent="box"), box=Handler(collect, key="input[0]"))
    assert completed(finish(system, agents, ["ann", "bob", "amy"])) == [1, 1, 2]
    assert "it went off" in finish(system, agents, ["boom"]).error.message


def test_a_message_that_waits_for_an_approval_holds_up_those_behind_it(system):
    @tellask.tool(needs_approval=True)
    def pay(ctx: tellask.Context) -> str:
        """Pay."""
        return f"{ctx.deps} paid for {ctx.key}"

    model = ScriptedModel({"on_clerk": lambda request: call("pay") if request.messages[-1].text == "pay" else "ok"})
    agents = entities(clerk=Handler(LLM(tools=[pay])))
    system.host(agents, deps="the host", models={"default": model})
    ref = system.entity(agents, "clerk", "ann")
    first, second = ref.ask("pay"), ref.ask("hello")
    system.idle().get(WAIT)
    (wait,) = system.status(ref.session).get(WAIT).waiting
    assert [each.data for each in ref.pending().get(WAIT)] == ["hello"]
    system.attach(agents, ref.session, deps="a sender", models={"default": model}).approve(wait.id)
    assert (first.get(WAIT), second.get(WAIT)) == ("ok", "ok")
    assert events(system, ref.session, "tool_returned")[0].content[0].text == "the host paid for ann"


def test_cancelling_an_entitys_run_answers_its_asker_and_frees_it(system):
    async def stubborn(ctx, message):
        return await ctx.receive() if message else "next"

    ref = system.entity(agents := entities(box=Handler(stubborn)), "box", "a")
    first, second = ref.ask(True), ref.ask(False)
    system.idle().get(WAIT)
    system.cancel(ref.session)
    with pytest.raises(CallError, match="Cancelled"):
        first.get(WAIT)
    assert second.get(WAIT) == "next"
    with pytest.raises(Refused, match="takes only messages"):
        system.start(entities("main", main=collect), session=ref.session)
    with pytest.raises(Refused, match="only entities"):
        system.start(agents)


def test_a_full_mailbox_refuses_every_kind_of_sender(system):
    async def floods(ctx, input):
        results = await asyncio.gather(
            *(ctx.tell("box", n, key="a", after=60) for n in range(5)), return_exceptions=True
        )
        with pytest.raises(MailboxFull, match="box/a holds its max_mailbox of 3"):
            await ctx.ask("box", key="a")
        return [type(each).__name__ for each in results]

    async def careless(ctx, input):
        ctx.tell("box", "lost", key="a")

    def with_root(run):
        return entities(
            "main", main=Function(run=run, tells=["box"], asks=["box"]), box=Handler(collect, max_mailbox=3)
        )

    assert completed(finish(system, with_root(floods))) == ["Ack"] * 3 + ["MailboxFull"] * 2
    assert finish(system, with_root(careless)).error.type == "MailboxFull"
    ref = system.entity(with_root(floods), "box", "a")
    for send in (ref.tell, ref.ask):
        with pytest.raises(MailboxFull):
            send("more").get(WAIT)
    assert [each.data for each in ref.pending().get(WAIT)] == [0, 1, 2]


@dataclasses.dataclass
class Delivery:
    add: int


def test_bad_input_is_named_and_blocks_nothing(system):
    async def typed(ctx, message: Delivery):
        return message.add

    async def main(ctx, input):
        await getattr(ctx, input[0])(*input[1], **input[2])

    agents = entities(
        "main", main=Function(run=main, asks=["stock"], tells=["stock"]), stock=Handler(typed), box=Handler(collect)
    )
    ref = system.entity(agents, "stock", "a")
    for cause, attempt in {
        "no entity 'stok'; did you mean 'stock'": lambda: system.entity(agents, "stok", "a"),
        "200": lambda: system.entity(agents, "stock", "x" * 201),
        "key": lambda: system.entity(agents, "stock", None),
        "does not fit the annotation": lambda: ref.tell({"add": "many"}),
        "cron": lambda: ref.tell({"add": 1}, cron="daily"),
        "Europe/Oslo": lambda: ref.tell({"add": 1}, cron="0 9 * * *", timezone="Europe/Olso"),
        "only one of": lambda: ref.tell({"add": 1}, after=1, at=2),
        "seconds": lambda: ref.ask({"add": 1}, timeout=-1),
    }.items():
        with pytest.raises(Refused, match=cause):
            attempt()
    for cause, input in {
        "may not ask 'box'": ["ask", ["box", 1], {"key": "a"}],
        "may not tell 'box'": ["tell", ["box", 1], {"key": "a"}],
        "say which 'stock' is meant": ["ask", ["stock", 1], {}],
        "cron": ["tell", ["stock", 1], {"key": "a", "cron": "61 * * * *"}],
        "does not fit": ["ask", ["stock", {"add": "many"}], {"key": "a"}],
    }.items():
        assert cause in finish(system, agents, input).error.message
    assert ref.ask({"add": 2}).get(WAIT) == 2


def test_deps_are_the_hosts_and_tenants_stay_apart(system):
    async def who(ctx, message):
        return [ctx.deps, await collect(ctx, message)]

    async def main(ctx, key):
        return await ctx.ask("box", key=key)

    agents = entities("main", main=Function(run=main, asks=["box"]), box=Handler(who))
    assert completed(finish(system, agents, "a", deps="the sender's")) == [None, 1]
    system.host(agents, deps=lambda tenant, session: f"{tenant} {session}")
    assert completed(finish(system, agents, "a", tenant="acme")) == ["acme @entity:shop:box:a", 1]
    names = ["acme", "acme:", "acme:@entity:shop:box:", "@entity", "%40entity"]
    sessions = {
        system.entity(agents, "box", key, tenant=tenant).session for tenant in (None, *names) for key in ("a", *names)
    }
    assert len(sessions) == 36
    assert [each.tenant for each in system.entities(tenant="acme").get(WAIT)] == ["acme"]


def test_deleting_an_entity_erases_its_state_and_its_mailbox(system, clock):
    used, unused = system.entity(BOX, "box", "a"), system.entity(BOX, "box", "b")
    used.ask(1).get(WAIT)
    for ref in (used, unused):
        ref.tell("later", after=5).get(WAIT)
        assert not system.delete(ref.session, idle_since=clock.now() + 100).get(WAIT)
        assert system.delete(ref.session).get(WAIT)
    clock.advance(10).get(WAIT)
    assert (system.entities().get(WAIT), seen(system, used), seen(system, unused)) == ([], [], [])


def test_a_store_without_mailboxes_refuses_entities_and_still_sleeps(clock):
    async def nap(ctx, input):
        await ctx.sleep(100)
        return "rested"

    with tellask.System(HookedStore(), clock=clock) as system:
        with pytest.raises(Refused, match="this store has no mailboxes"):
            system.entity(BOX, "box", "a")
        run = system.start(entities("main", main=nap, limits=tellask.Limits(max_seconds=50)))
        clock.advance(100).get(WAIT)
        assert completed(run.result().get(WAIT)) == "rested"
