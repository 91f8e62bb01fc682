"""Deletions, repeats, restarts and deploys leave no asker without an answer, and repeat no work."""

import asyncio
import sqlite3
from contextlib import closing
from functools import partial

import pytest
from msgspec.structs import replace
from support import WAIT, Gate, completed, finish
from support.entities import Handler, check_logs, collect, entities, seen

import tellask
from tellask import CallError, Function, Refused, Schedule

DAY = 86400


async def nap(ctx, seconds):
    await ctx.sleep(seconds)
    return "woke"


async def ask_slow(ctx, seconds):
    return await ctx.ask("slow", seconds, key="k")


NAPS = entities(
    "asker", asker=Function(run=ask_slow, asks=["slow"]), front=Handler(ask_slow, asks=["slow"]), slow=Handler(nap)
)


def test_deleting_an_entity_fails_all_who_wait_for_it(system):
    slow, front = system.entity(NAPS, "slow", "k"), system.entity(NAPS, "front", "f")
    in_hand = slow.ask(DAY)
    system.idle().get(WAIT)
    queued, run, through_front = [slow.ask(0) for _ in range(300)], system.start(NAPS, 0), front.ask(0)
    system.idle().get(WAIT)
    assert system.delete(slow.session).get(WAIT)
    for answer in in_hand, *queued, through_front:
        with pytest.raises(CallError, match="the entity was deleted"):
            answer.get(WAIT)
    assert "the entity was deleted" in str(run.result().get(WAIT).error)
    assert front.ask(0).get(WAIT) == "woke"


def test_a_message_that_comes_while_an_entity_is_deleted_starts_it_afresh(store, system, monkeypatch):
    ref, delete = system.entity(OLD, "box", "k"), store.delete
    assert ref.ask("old").get(WAIT) == 1
    ref.tell("new", after=DAY).get(WAIT)
    (row,) = store.rows(ref.session, "message", None, 1)

    def delete_after_a_message(*arguments):
        store.edit([tellask.MailboxRequest(edit=tellask.MailboxEdit(put=(replace(row, due=0),)))])
        delete(*arguments)

    monkeypatch.setattr(store, "delete", delete_after_a_message)
    assert system.delete(ref.session).get(WAIT)
    assert seen(system, ref) == ["new"]


def test_a_run_does_not_sleep_through_a_timeout_of_its_own(system):
    timeouts = tellask.Future()

    async def guarded(ctx, input):
        try:
            async with asyncio.timeout(10**6) as timeout:
                timeouts.resolve(partial(asyncio.get_running_loop().call_soon_threadsafe, timeout.reschedule, 0))
                await ctx.sleep(DAY)
        except TimeoutError:
            return "timed out"

    run = system.start(entities("guarded", guarded=guarded))
    system.idle().get(WAIT)
    timeouts.get(WAIT)()
    assert completed(run.result().get(WAIT)) == "timed out"


def test_sleeping_runs_that_are_started_again_after_a_restart_all_go_on(store, clock):
    agents = entities("nap", nap=nap)
    with tellask.System(store, clock=clock) as system:
        for id in "ab":
            system.start(agents, 60, session=id, request_id=id)
        system.idle().get(WAIT)
    clock.advance(DAY).get(WAIT)
    with tellask.System(store, clock=clock) as system:
        for id in "ab":
            assert completed(finish(system, agents, 60, session=id, request_id=id)) == "woke"
            system.idle().get(WAIT)


def test_an_ask_whose_answer_was_trimmed_is_never_carried_out_again(system, clock):
    async def pay(ctx, input):
        await ctx.ask("account", "debit", key="k")
        raise ValueError("out of stock")

    agents = entities(order=Handler(pay, asks=["account"]), account=Handler(collect, keep="1d"))
    order, account = system.entity(agents, "order", 1), system.entity(agents, "account", "k")
    order.tell()
    system.idle().get(WAIT)
    account.ask("other").get(WAIT)
    clock.advance(2 * DAY).get(WAIT)
    for _ in range(2):
        order.resend(order.failed().get(WAIT)[0].id).get(WAIT)
        assert seen(system, account) == ["debit", "other"]
        assert "AnswerLost" in str(order.failed().get(WAIT)[0].error)
    check_logs(system)


def test_a_repeated_ask_gets_a_finished_answer_at_once_and_leaves_nothing_behind_a_timeout(system, clock):
    slow = system.entity(NAPS, "slow", "k")
    assert slow.ask(0, request_id="done").get(WAIT) == "woke"
    first = slow.ask(DAY, request_id="slow")
    system.idle().get(WAIT)
    assert slow.ask(0, request_id="done").get(WAIT) == "woke"
    impatient, patient = slow.ask(DAY, request_id="slow", timeout=1), slow.ask(DAY, request_id="slow")
    clock.advance(2).get(WAIT)
    with pytest.raises(TimeoutError):
        impatient.get(WAIT)
    assert len(slow.pending().get(WAIT)) == 1
    clock.advance(DAY).get(WAIT)
    assert first.get(WAIT) == patient.get(WAIT) == "woke"


OLD = entities(box=Handler(collect))
NEW = entities(
    box=Handler(collect),
    added=Handler(collect),
    schedules={"hourly": Schedule(entity="box", key="k", message="tick", cron="0 * * * *")},
)


def test_older_code_leaves_the_messages_of_an_entity_that_it_lacks(store, clock):
    with tellask.System(store, clock=clock) as old:
        old.host(OLD).get(WAIT)
        old.entity(NEW, "added", "k", deliver=False).tell("hello").get(WAIT)
        old.idle().get(WAIT)
    with tellask.System(store, clock=clock) as new:
        assert seen(new, new.entity(NEW, "added", "k")) == ["hello"]


def test_a_schedule_that_has_gone_from_its_mailbox_is_stored_again(system, clock):
    box = system.entity(NEW, "box", "k")
    system.idle().get(WAIT)
    assert system.delete(box.session).get(WAIT)
    clock.advance(2 * 3600).get(WAIT)
    assert seen(system, box) == ["tick", "tick"]


def test_a_system_that_only_sends_runs_nothing_and_gets_its_answers(shared):
    async def whose(ctx, message):
        return ctx.deps

    agents = entities(box=Handler(whose))
    with tellask.System(shared) as sender:
        answer = sender.entity(agents, "box", "k", deliver=False).ask()
        sender.idle().get(WAIT)
        assert not answer.done
        with tellask.System(shared) as host:
            host.host(agents, deps="the host's")
            assert answer.get(WAIT) == "the host's"


def test_a_cron_line_that_fired_only_in_the_past_is_refused(system):
    when = {"cron": "* 2 * 3 0L", "timezone": "Europe/Berlin"}  # Summer time now skips that hour.

    async def schedule(ctx, message):
        await ctx.tell("box", "tick", **when)

    ref = system.entity(entities(box=Handler(schedule, tells=["box"])), "box", "k")
    with pytest.raises(Refused, match="never fires"):
        ref.tell(**when)
    with pytest.raises(CallError, match="never fires"):
        ref.ask().get(WAIT)


def test_a_key_of_none_is_not_taken_for_the_callers_own(system):
    async def credit(ctx, to):
        await ctx.tell("account", 10, key=to)

    with pytest.raises(CallError, match="in the key of 'account'"):
        system.entity(entities(account=Handler(credit, tells=["account"])), "account", "k").ask(None).get(WAIT)


def test_new_messages_do_not_get_runs_resumed_together_that_one_more_crash_would_pause(tmp_path):
    gate = Gate()
    agents = entities(box=Handler(gate.wait))
    for life in range(3):
        with tellask.System(tmp_path / f"{life}.db") as system:
            for told in [system.entity(agents, "box", key).tell() for key in "ab"]:
                told.get(WAIT)
            gate.reached(2 if life < 2 else 1)
            ends = [system.status(f"@entity:shop:box:{key}").get(WAIT).seq for key in "ab"]
            with closing(sqlite3.connect(tmp_path / f"{life}.db")) as connection:  # What a crash would leave.
                connection.execute(f"VACUUM INTO '{tmp_path / f'{life + 1}.db'}'")
    assert ends[0] != ends[1]


def test_a_run_still_wakes_after_it_fell_asleep_while_its_answers_were_being_read(monkeypatch):
    monkeypatch.setattr("tellask.actors.session.phases.running.IDLE_SECONDS", 0.05)
    store, asleep = tellask.open_store("memory"), [Gate() for _ in range(3)]
    peek, gates, held = store.peek, iter(asleep), set()

    def peek_until_asleep(wanted, now):
        found = peek(wanted, now)
        if answers := {row.position for rows in found for row in rows if b'"answered"' in row.data} - held:
            held.update(answers)
            next(gates).block()
        return found

    async def main(ctx, input):
        for gate in asleep:
            try:
                await ctx.ask("box", key="k")
            finally:
                gate.open()  # Falling asleep stops this code.
        await ctx.sleep(0.2)

    store.peek = peek_until_asleep
    agents = entities("main", main=Function(run=main, asks=["box"]), box=Handler(collect))
    with tellask.System(store) as system:
        assert system.start(agents).result().get(WAIT).status == "completed"


def test_a_late_answer_is_taken_from_the_mailbox_while_its_asker_works_on():
    store, late, taken = tellask.open_store("memory"), Gate(), Gate()
    edit = store.edit

    def edit_and_tell(requests):
        applied = edit(requests)
        if any(request.edit.take for request in requests):
            taken.open()
        return applied

    async def main(ctx, input):
        with pytest.raises(TimeoutError):
            await ctx.ask("slow", key="k", timeout=0)
        late.open()
        await taken.wait()

    store.edit = edit_and_tell
    agents = entities("main", main=Function(run=main, asks=["slow"]), slow=Handler(late.wait))
    with tellask.System(store) as system:
        completed(system.start(agents).result().get(WAIT))
