"""The simulator runs the entities that a run reaches, and reports a result that depends on the order of messages."""

import json
from itertools import count

import pytest
from click.testing import CliRunner
from support import WAIT, completed, events, finish
from support.entities import Handler, collect, entities

from tellask import LLM, Function, Map, Refused, Schedule, Sequence
from tellask.cli import main as cli
from tellask.testing import Divergence, ScriptedModel, call, simulate

DAY = 86400


async def account(ctx, message):
    balance = message.get("set", ctx.state.get("balance", 0)) + message.get("add", 0)
    await ctx.set("balance", balance)
    return balance


async def reads_then_writes(ctx, amount):
    balance = await ctx.ask("account", {}, key="joint")
    await ctx.ask("account", {"set": balance + amount}, key="joint")


async def adds(ctx, amount):
    await ctx.ask("account", {"add": amount}, key="joint")


async def fans_out(ctx, amounts):
    for n, amount in enumerate(amounts):
        await ctx.tell("payer", amount, key=n)


def bank(pay, handler=account):
    return entities(
        root="main",
        main=Function(run=fans_out, tells=["payer"]),
        payer=Handler(pay, asks=["account"]),
        account=Handler(handler),
    )


def test_a_lost_update_between_two_entities_is_found_and_its_seed_finds_it_again():
    with pytest.raises(Divergence, match="the state of account/joint differs") as raised:
        simulate(bank(reads_then_writes), [1, 2], seeds=30)
    assert "it depends on the order of messages: message " in str(raised.value)
    assert raised.value.entity == "@entity:shop:account:joint"
    assert sum(event.kind == "run_started" for event in raised.value.log) == 4


@pytest.mark.slow
def test_an_order_that_changes_only_answers_on_the_way_is_no_race():
    report = simulate(bank(adds), [1, 2, 3], seeds=30)
    assert (report.compared, report.entities) == (30, 4)
    assert set(report.faults) == {"crash", "lost reply", "refused commit"}


def test_an_output_that_depends_on_the_order_is_a_race():
    async def ticket(ctx, item):
        return await ctx.ask("account", {"add": 1}, key="joint")

    agents = entities(
        root="main", main=Map(agent="a"), a=Function(run=ticket, asks=["account"]), account=Handler(account)
    )
    with pytest.raises(Divergence, match=r"(?s)the output differs.*order of messages"):
        simulate(agents, [1, 2], seeds=30)


@pytest.mark.slow
def test_a_recorded_answer_to_other_arguments_gives_no_false_alarm():
    async def adds_in_a_step(ctx, message):
        await ctx.set("balance", await ctx.step(sum, [ctx.state.get("balance", 0), message["add"]]))

    report = simulate(bank(adds, adds_in_a_step), [1, 2], seeds=20)
    assert 0 < report.compared < 20
    assert "another order of messages needed an answer that was not recorded" in str(report)


def test_a_handler_that_shares_a_variable_differs_in_any_order():
    serials = count()

    async def numbers(ctx, message):
        await ctx.set("serial", next(serials))

    with pytest.raises(Divergence, match="entity:   account/joint"):
        simulate(bank(adds, numbers), [1], seeds=3)


def test_a_deadlock_that_only_some_orders_have_is_found():
    async def peer(ctx, other):
        return other and await ctx.ask("peer", key=other)

    async def main(ctx, input):
        await ctx.tell("peer", "b", key="a")
        await ctx.sleep(0.05)
        await ctx.tell("peer", "a", key="b")

    agents = entities(root="main", main=Function(run=main, tells=["peer"]), peer=Handler(peer, asks=["peer"]))
    with pytest.raises(Divergence, match=r"of the tells to peer/. fail"):
        simulate(agents, seeds=60)


async def order(ctx, message):
    if message == "open":
        await ctx.tell("order", "expire", after=ctx.deps, name="expiry")
    elif message == "pay":
        await ctx.unschedule("order", "expiry")
    if ctx.state.get("status", "open") == "open":
        await ctx.set("status", message)


async def pays_after_a_day(ctx, input):
    await ctx.ask("order", "open", key=1)
    await ctx.sleep(DAY)
    await ctx.tell("order", "pay", key=1)


def test_timers_run_in_virtual_time_and_one_that_races_a_message_is_found():
    main = Function(run=pays_after_a_day, asks=["order"], tells=["order"])
    agents = entities(root="main", main=main, order=Handler(order, tells=["order"]))
    assert simulate(agents, seeds=10, deps=2 * DAY).compared == 10
    with pytest.raises(Divergence, match="the state of order/1 differs"):
        simulate(agents, seeds=40, deps=DAY + 0.1)


@pytest.mark.slow
def test_a_cron_line_runs_up_to_the_horizon_and_declared_schedules_do_not_run():
    ticks = []

    async def tick(ctx, message):
        await ctx.set("n", ctx.state.get("n", 0) + 1)
        await ctx.step(ticks.append, ctx.idempotency_key)

    async def main(ctx, input):
        await ctx.tell("clock", None, key="a", cron="0 * * * *")

    schedules = {"other": Schedule(entity="clock", key="b", cron="* * * * *")}
    agents = entities(
        "main", schedules=schedules, main=Function(run=main, tells=["clock"]), clock=Handler(tick, keep=60)
    )
    report = simulate(agents, seeds=4)
    assert (report.compared, report.entities, report.undelivered) == (4, 1, 1)
    assert 24 <= len(ticks) <= 26


@pytest.mark.slow
def test_llm_entities_and_tools_that_ask_get_recorded_answers():
    async def balance(ctx) -> int:
        """Read the balance."""
        await ctx.tell("box", "looked", key="audit")
        return await ctx.ask("account", {"add": 5}, key="joint")

    agents = entities(
        root="main",
        main=Sequence(steps=["user", "user"]),
        user=Handler(LLM(tools=[balance], asks=["account"], tells=["box"], memory=True), key="task"),
        account=Handler(account, key="'joint'"),
        box=Handler(collect, key="'notes'"),
    )
    turn = (call("balance"), call("tell_box", message="later", after_seconds=DAY))
    model = ScriptedModel(lambda request: turn if request.messages[-1].role == "user" else request.messages[-1].text)
    report = simulate(agents, "ann", seeds=10, models={"default": model})
    assert (len(model.requests), report.entities) == (4, 4)
    assert report.compared > 5


@pytest.mark.slow
def test_a_recorded_run_starts_from_its_entities_earlier_state_and_nothing_is_delivered(system):
    async def pay(ctx, amount):
        await (reads_then_writes if await ctx.ask("account", {}, key="joint") >= 100 else adds)(ctx, amount)

    agents = bank(pay)
    joint = system.entity(agents, "account", "joint")
    completed(finish(system, agents, [1, 2], session="poor"))
    system.idle().get(WAIT)
    joint.ask({"add": 100}).get(WAIT)
    completed(finish(system, agents, [1, 2], session="rich"))
    system.idle().get(WAIT)
    before = events(system, joint.session)
    assert simulate(agents, seeds=10, recorded=(system, "poor")).compared == 10
    with pytest.raises(Divergence, match=r'account/joint differs: \{"balance":10'):
        simulate(agents, seeds=30, recorded=(system, "rich"))
    assert events(system, joint.session) == before


def test_what_cannot_be_simulated_is_refused_with_the_reason(system):
    async def main(ctx, input):
        await ctx.ask("box", 1, key="a")
        await ctx.receive()
        await ctx.ask("box", 2, key="a")

    agents = entities("main", main=Function(run=main, asks=["box"]), box=Handler(collect))
    run, box = system.start(agents, session="s"), system.entity(agents, "box", "a")
    assert run.result().get(WAIT).status == "waiting"
    box.ask("from outside").get(WAIT)
    run.send(None).get(WAIT)
    completed(run.result().get(WAIT))
    with pytest.raises(Refused, match="box/a, which cannot be simulated: between this run's messages"):
        simulate(agents, recorded=(system, "s"))
    with pytest.raises(Refused, match="is an entity's"):
        simulate(agents, recorded=(system, box.session))

    async def waits(ctx, message):
        await ctx.receive()

    with pytest.raises(Refused, match="waits for @entity:shop:box:a, which is waiting"):
        simulate(entities("main", main=Function(run=main, asks=["box"]), box=Handler(waits)))


def test_the_command_finds_the_race_and_leaves_the_store_alone(tmp_path):
    (tmp_path / "racy_bank.py").write_text(
        "async def pay(ctx, amount):\n"
        "    await ctx.ask('account', await ctx.ask('account', None, key=1) + amount, key=1)\n"
        "async def keep(ctx, new):\n"
        "    await ctx.set('balance', balance := new or ctx.state.get('balance', 0))\n"
        "    return balance\n"
    )
    (tmp_path / "bank.yaml").write_text(
        "root: main\nagents:\n"
        "  main: {kind: map, agent: pay, over: '[1, 2]'}\n"
        "  pay: {kind: function, run: 'racy_bank:pay', asks: [account]}\n"
        "  account: {kind: entity, agent: keep}\n"
        "  keep: {kind: function, run: 'racy_bank:keep'}\n"
    )
    store = tmp_path / "real.db"
    done = CliRunner().invoke(cli, ["simulate", str(tmp_path / "bank.yaml"), "--store", str(store), "--json"])
    assert done.exit_code == 1, done.output
    assert json.loads(done.stdout)["divergence"]["entity"].endswith(":account:1")
    assert not store.exists()


def test_a_tell_that_a_cancelled_item_sends_only_under_some_schedules_is_no_divergence():
    async def noted(message):
        return message

    async def note(ctx, message):
        return await ctx.step(noted, message)

    async def first_fails(ctx, n):
        if not n:
            await ctx.step(noted, n)
            raise ValueError("no")
        for _ in range(5 * n):
            await ctx.emit(n)
        await ctx.tell("notes", n, key=n)
        await ctx.receive()

    agents = entities(
        "main", main=Map(agent="each"), each=Function(run=first_fails, tells=["notes"]), notes=Handler(note)
    )
    assert simulate(agents, [0, 1, 2], seeds=20, allow_failure=True).schedules == 20
