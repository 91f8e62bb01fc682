"""Subscriptions outlast a store that fails for a while, and nothing hangs on one that stays dead."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import WAIT, Gate, HookedStore, completed, events, finish, forever, topology

import tellask
from tellask.actors.services import subscriber
from tellask.actors.session import reading


class Flaky(HookedStore):
    """The methods that are named in `down` fail."""

    def __init__(self):
        super().__init__()
        self.down = ()
        self._failures = threading.Semaphore(0)
        for name in ("read", "info", "commit", "mark"):
            setattr(self, name, self._guard(name, getattr(self, name)))

    def failed(self, times):
        for _ in range(times):
            assert self._failures.acquire(timeout=WAIT), "the store was left alone"

    def _guard(self, name, method):
        def call(*args):
            if name in self.down:
                self._failures.release()
                raise tellask.StoreError("the store is down")
            return method(*args)

        return call


ALL = ("read", "info", "commit", "mark")


@pytest.fixture
def store():
    return Flaky()


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


@pytest.fixture
def system(store, pool):
    with tellask.System(store) as system:
        yield system


@pytest.fixture
def other(store):
    with tellask.System(store.inner) as system:
        yield system


@pytest.mark.parametrize("owner", ["system", "other"])
def test_the_events_of_a_run_outlast_an_outage(request, store, system, pool, owner):
    gate = Gate()
    team = topology(main=gate.wait)
    request.getfixturevalue(owner).start(team, session="s")
    gate.reached()
    run = system.attach(team, "s")
    stream = run.events()
    seen = [next(stream), next(stream)]
    rest = pool.submit(list, stream)
    system.status("s").get(WAIT)
    store.down = ALL
    store.failed(4)
    store.down = ()
    gate.open()
    assert seen + rest.result(WAIT) == events(system, "s")
    completed(run.result().get(WAIT))


def test_a_read_that_fails_is_made_again(store, system, other, pool):
    other.publish("s", 1).get(WAIT)
    stream = system.subscribe("s")
    next(stream)
    store.down = ("read",)
    other.publish("s", 2).get(WAIT)
    second = pool.submit(next, stream)
    store.failed(2)
    store.down = ()
    assert second.result(WAIT).data == 2


def test_a_first_read_that_fails_ends_the_subscription(store, system):
    store.down = ALL
    with pytest.raises(tellask.StoreError):
        next(system.subscribe("s"))


def test_the_events_of_a_run_end_when_a_dead_store_interrupts_it(store, system, pool):
    gate = Gate()
    run = system.start(topology(main=gate.wait))
    gate.reached()
    stream = run.events()
    next(stream)
    store.down = ALL
    gate.open()
    assert [event.kind for event in pool.submit(list, stream).result(WAIT)] == ["agent_started"]
    assert run.result().get(WAIT).status == "interrupted"


def test_the_events_of_a_finished_run_give_up_on_a_dead_store(store, system, pool, monkeypatch):
    monkeypatch.setattr(subscriber, "OUTAGE_SECONDS", 0.1)
    monkeypatch.setattr(subscriber, "PAGE", 1)
    session = finish(system, team := topology(main=lambda ctx, _: 1)).session
    run = system.attach(team, session)
    stream = run.events()
    run.result().get(WAIT)
    next(stream)
    store.down = ALL
    assert isinstance(pool.submit(list, stream).exception(WAIT), tellask.StoreError)


@pytest.mark.parametrize("closes", [False, True], ids=["patience", "closing"])
def test_following_a_run_elsewhere_does_not_hang_on_a_dead_store(store, system, other, pool, monkeypatch, closes):
    monkeypatch.setattr(reading, "OUTAGE_SECONDS", 2 * WAIT if closes else 0.1)
    other.start(team := topology(main=forever), session="s").accepted().get(WAIT)
    stream = system.attach(team, "s").events()
    next(stream)
    store.down = ALL
    rest = pool.submit(list, stream)
    store.failed(1)
    if closes:
        system.close().get(WAIT)
    assert isinstance(rest.exception(WAIT), tellask.StoreError | tellask.SystemClosed)
