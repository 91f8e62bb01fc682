"""Any run of a long session is found by a look-up, and is what the whole log says."""

import pytest
from msgspec.structs import replace
from support import WAIT, HookedStore, completed, topology

import tellask
from tellask import StateKey

FEW = 300
"""Events. The sessions here have thousands."""


async def add(ctx, input):
    await ctx.set("total", 1)
    await ctx.set("local", input)
    if input == "listen":
        await ctx.receive()
    if input == "fail" and not ctx.deps:
        raise ValueError("not yet")
    return input


AGENTS = topology(main=add, state={"total": StateKey(reduce="sum"), "local": StateKey(scope="run")})


def fill(system, numbers):
    runs = [system.start(AGENTS, n, session="s", request_id=f"r{n}" if n % 2 else None) for n in numbers]
    return [run.result().get(WAIT) for run in runs]


def reading(store, future):
    store.events_read = 0
    answer = future().get(WAIT)
    assert store.events_read < FEW
    return answer


@pytest.mark.slow
def test_a_repeated_request_id_and_the_status_of_any_run_are_look_ups():
    store = HookedStore()
    with tellask.System(store) as system:
        results = fill(system, range(4000))
    with tellask.System(store) as system:
        for n in (1, 1001, 2345, 3997, 3999):
            again = reading(store, lambda n=n: system.start(AGENTS, n, session="s", request_id=f"r{n}").result())
            assert (again, again.state) == (results[n], {"total": n + 1, "local": n})
            assert reading(store, lambda n=n: system.status("s", results[n - 1].run)) == results[n - 1]


@pytest.mark.slow
def test_an_earlier_runs_message_is_acknowledged_again_by_a_look_up():
    store = HookedStore()
    with tellask.System(store) as system:
        fill(system, range(300))
        run = system.start(AGENTS, "listen", session="s")
        ack = run.send("hello", request_id="m").get(WAIT)
        completed(run.result().get(WAIT))
        fill(system, range(300, 600))
        assert reading(store, lambda: run.send("hello", request_id="m")) == ack
        with pytest.raises(tellask.Refused, match="the run is over"):
            reading(store, lambda: run.send("hello", request_id="other"))
        assert store.events_read < FEW


@pytest.mark.slow
def test_look_ups_hold_through_failures_resumes_restarts_and_a_fork():
    store, results = HookedStore(), []
    for n in range(150):
        with tellask.System(store) as system:
            results += fill(system, [n])
            results.append(system.start(AGENTS, "fail", session="s").result().get(WAIT))
        if n % 3:
            with tellask.System(store) as system:
                results[-1] = system.resume(AGENTS, "s", deps="mended").result().get(WAIT)
    with tellask.System(store) as system:
        fork = system.fork("s").get(WAIT)
        for result in results:
            assert reading(store, lambda result=result: system.status("s", result.run)) == result
        for result in results[::20]:
            assert reading(store, lambda result=result: system.status(fork, result.run)).state == result.state


@pytest.mark.parametrize(
    ("prefixes", "value"), [(("position:", "state:"), None), (("state:",), None), ("state:", b"{"), ("position:", b"")]
)
def test_a_mark_that_is_missing_or_damaged_is_only_a_lost_shortcut(prefixes, value):
    store = HookedStore()
    with tellask.System(store) as system:
        results = fill(system, range(200))
        store.mark = lambda session, key: value if key.startswith(prefixes) else store.inner.mark(session, key)
        assert system.start(AGENTS, 151, session="s", request_id="r151").result().get(WAIT) == results[151]
        with pytest.raises(tellask.UnknownSession, match="holds no run"):
            system.status("s", "nobody").get(WAIT)


def test_a_runs_result_reaches_to_the_events_that_were_published_after_it(system):
    last = fill(system, range(100))[-1]
    ack = system.publish("s", "between").get(WAIT)
    fill(system, [100])
    assert system.status("s", last.run).get(WAIT) == replace(last, seq=ack.seq)


@pytest.mark.slow
def test_the_marks_of_a_growing_state_take_less_room_than_the_log():
    store = HookedStore()
    agents = topology(
        main=tellask.Function(run=lambda ctx, text: text, save_as="all"), state={"all": StateKey(reduce="append")}
    )
    with tellask.System(store) as system:
        for _ in range(400):
            completed(system.start(agents, "x" * 1000, session="s").result().get(WAIT))
    batches = [batch for commit in store.commits for batch in commit]
    kept = dict(mark for batch in batches for mark in batch.marks)
    assert sum(map(len, kept.values())) < sum(len(line) for batch in batches for line in batch.events)
