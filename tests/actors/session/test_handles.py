"""A `Run` names its run by an id until the session has accepted it, and shares no future with an actor."""

import contextvars
import dataclasses
import gc

import pykka
import pytest
from support import WAIT, Gate, HookedStore, completed, events, finish, forever, topology

import tellask
from tellask.actors.services import subscriber

ECHO = topology(main=lambda ctx, input: input)


def test_answering_a_handles_futures_does_not_change_the_run():
    gate = Gate()
    with tellask.System(HookedStore(before=lambda batches: gate.block())) as system:
        run = system.start(topology(main=forever), session="s")
        run.accepted().set(None)
        run.result().set_exception((ValueError, ValueError(), None))
        gate.open()
        run.cancel().get(WAIT)
        assert run.accepted().get(WAIT).run == run.result().get(WAIT).run
        assert system.status("s").get(WAIT).status == "cancelled"


def test_a_handle_keeps_to_its_run_when_a_later_one_starts_before_it_is_accepted():
    gate, store = Gate(), HookedStore()
    with tellask.System(store) as system:
        first = finish(system, ECHO, 1, session="s")
        store.before = lambda batches: gate.block()
        system.publish("s", "holds the store")
        gate.reached()
        resumed = system.resume(ECHO, "s")
        later = system.start(topology(main=forever), session="s")
        cancelled = resumed.cancel()
        gate.open()
        cancelled.get(WAIT)
        assert resumed.result().get(WAIT).run == first.run
        assert system.status("s", later.accepted().get(WAIT).run).get(WAIT).status == "running"


def test_commands_that_wait_for_the_lease_keep_their_order():
    gate, store = Gate(), HookedStore()
    acquire = store.acquire
    store.acquire = lambda sessions: gate.block() or acquire(sessions)
    with tellask.System(store) as system:
        acks = [system.publish("s", 0)]
        gate.reached()
        acks += [system.publish("s", n) for n in range(1, 50)]
        gate.open()
        assert [ack.get(WAIT).seq for ack in acks] == list(range(1, 51))
        assert [event.data for event in events(system, "s")] == list(range(50))


def test_handles_that_are_kept_do_not_keep_their_sessions_actors(system):
    runs = [system.start(ECHO, n) for n in range(20)]
    assert [completed(run.result().get(WAIT)) for run in runs] == list(range(20))
    for _ in range(3):  # Each is a round trip behind the sessions' last messages.
        system.sessions().get(WAIT)
    actors = [each for each in gc.get_objects() if issubclass(type(each), pykka.Actor) and each.actor_ref.is_alive()]
    assert "SessionActor" not in {type(each).__name__ for each in actors if getattr(each, "parent", 0) is system._root}


def test_other_events_do_not_crowd_a_runs_own_out_of_its_final_page(monkeypatch):
    monkeypatch.setattr(subscriber, "MAX_FINAL_PAGE", 5)
    monkeypatch.setattr(subscriber, "PAGE", 2)
    gate = Gate()
    with tellask.System("memory") as system:
        run = system.start(topology(main=gate.wait), session="s")
        unread = run.events()
        gate.reached()
        pykka.get_all([system.publish("s", n) for n in range(20)], timeout=WAIT)
        gate.open()
        completed(run.result().get(WAIT))
    assert [event.kind for event in unread] == ["run_started", "agent_started", "agent_finished", "run_finished"]


class NoLocks(tellask.StoreError):
    pass


def test_a_stores_own_class_of_error_reaches_the_caller():
    store = HookedStore()
    store.acquire = lambda sessions: [NoLocks("none left") for _ in sessions]
    with tellask.System(store) as system, pytest.raises(NoLocks, match="none left"):
        system.publish("s", 1).get(WAIT)


TENANT = contextvars.ContextVar("tenant")


@dataclasses.dataclass
class Bill:
    tenant: str = ""

    def __post_init__(self):
        self.tenant = TENANT.get()


def test_a_steps_result_is_decoded_with_the_callers_context_variables(system):
    def bill() -> Bill:
        return Bill()

    context = contextvars.copy_context()
    context.run(TENANT.set, "acme")
    assert completed(context.run(finish, system, topology(main=lambda ctx, _: ctx.step(bill).get().tenant))) == "acme"
