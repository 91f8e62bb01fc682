"""All that a store holds comes over, and goes on there."""

import gc
import sys
import tracemalloc
from contextlib import closing

import pytest
from copy_support import GOLDEN, ODD, contents, fill, only
from store_support import Writer, put, putting, row, sql
from support import WAIT, completed, finish
from support.entities import Handler, check_logs, collect, entities, seen
from support.postgres import PASSWORD, copy_format_1

import tellask
from tellask.runtime.stores.copying import tables
from tellask.runtime.stores.copying.copy import copy_store
from tellask.runtime.stores.sqlite.database import Database
from tellask.testing import VirtualClock

DAY = 86400


@pytest.mark.usefixtures("small_pages")
def test_every_row_comes_over_and_the_source_stays_as_it_was(route, opened):
    source, target = route
    before = contents(fill(source))
    copied = copy_store(source, target)
    assert contents(target) == contents(source) == before
    assert copied == ((7, 324, 23, 3, 6, 7, 1, 1, 5), False)
    assert copy_store(source, target) == (copied.totals, True)

    store = opened(target)
    assert store.sorted_marks([(b"", b"\xff")], 2) == [b"3", b"2"]
    assert store.unindexed("", 9) == []
    (repeat,) = store.edit([putting(row("c"), receipt=(f"{ODD}0", 0))])
    assert (repeat.outcome, repeat.position) == ("repeat", 8)
    assert put(store, row("c"))[0] > 13
    store.expire(1e9 / 3 - 1e-6, 0)
    assert sql(target, "SELECT count(*) FROM receipts") == [(5,)]
    store.expire(1e9 / 3, 0)
    assert sql(target, "SELECT count(*) FROM receipts") == [(0,)]
    Writer(store, "trimmed").append()
    assert len(store.read("trimmed", 0, 1000)) == 311


async def order(ctx, input):
    match input:
        case "wait":
            return (await ctx.receive()).data
        case "sleep":
            await ctx.sleep(2 * DAY)
            return "rested"
    return await ctx.ask("box", "asked", key="held")


async def handle(ctx, message):
    return await collect(ctx, (await ctx.receive()).data if message == "hold" else message)


SHOP = entities(
    root="order",
    order=tellask.Function(run=order, asks=["box"]),
    box=Handler(handle),
    brief=Handler(collect, keep="1h"),
    schedules={"daily": tellask.Schedule(entity="box", key="report", message="tick", cron="0 0 * * *")},
)


def test_waiting_runs_and_pending_timers_go_on_in_the_copy(route):
    source, target = route
    clock = VirtualClock(20_000 * DAY + 60)
    with tellask.System(source, clock=clock) as system:
        system.host(SHOP).get(WAIT)
        held, mine = system.entity(SHOP, "box", "held"), system.entity(SHOP, "box", "a", tenant="acme")
        for message in "hold", "behind":
            held.tell(message).get(WAIT)
        ack = mine.tell("once", request_id="r").get(WAIT)
        mine.tell("boom")
        mine.tell("tomorrow", after=DAY)
        mine.tell("withdrawn", after=DAY, name="review")
        for input in "wait", "sleep", "ask":
            system.start(SHOP, input, session=input)
        brief = system.entity(SHOP, "brief", "b")
        for message in 1, 2, 3:
            brief.tell(message)
            clock.advance(7200).get(WAIT)
        assert system.info(brief.session).get(WAIT).trimmed
        assert [system.info(session).get(WAIT).asleep for session in ("sleep", "ask")] == [True, True]

    copy_store(source, target)

    with tellask.System(target, clock=clock) as system:
        system.host(SHOP).get(WAIT)
        mine = system.entity(SHOP, "box", "a", tenant="acme")
        assert mine.tell("once", request_id="r").get(WAIT) == ack
        assert mine.unschedule("review").get(WAIT)
        assert [message.data for message in mine.failed().get(WAIT)] == ["boom"]
        assert (seen(system, mine), seen(system, system.entity(SHOP, "box", "held"))) == (["once"], [])
        for session in "wait", held.session:
            system.resume(SHOP, session).send("go").get(WAIT)
        system.entity(SHOP, "brief", "b").tell(4)
        clock.advance(2 * DAY).get(WAIT)

        assert [completed(system.status(s).get(WAIT)) for s in ("wait", "sleep", "ask")] == ["go", "rested", 3]
        assert seen(system, mine) == ["once", "tomorrow"]
        assert seen(system, system.entity(SHOP, "box", "held")) == ["go", "behind", "asked"]
        assert seen(system, system.entity(SHOP, "box", "report")) == ["tick", "tick"]
        assert seen(system, system.entity(SHOP, "brief", "b")) == [1, 2, 3, 4]
        check_logs(system)


@pytest.fixture
def old_copy(route, monkeypatch):
    """Copies a golden store, which must stay in format 1."""
    monkeypatch.syspath_prepend(GOLDEN)
    source, target = route

    def copy(name):
        copy_format_1(GOLDEN / name, source)
        copy_store(source, target)
        assert contents(target) == contents(source)
        assert sql(source, "SELECT max(epoch) > 0 FROM sessions") == [(True,)]
        assert sql(target, "SELECT count(*) FROM sessions WHERE NOT unindexed") == [(0,)]
        return target

    return copy


def test_the_first_releases_unfinished_runs_go_on_in_the_copy(old_copy):
    target = old_copy("format1.db")
    from shop import MODELS, SHOP

    with tellask.System(target, MODELS) as system:
        assert finish(system, SHOP, session="finished", request_id="first").output == "refunded 30, message 3"
        assert completed(system.resume(SHOP, "interrupted").result().get(WAIT)) == "refunded 60, message 3"
        run = system.resume(SHOP, "waiting")
        run.approve(system.status("waiting").get(WAIT).waiting[0].id)
        assert completed(run.result().get(WAIT)) == "refunded 160, message 3"


@only("sqlite to postgres")
def test_a_session_of_the_first_release_in_each_status_comes_over(old_copy):
    target = old_copy("statuses1.db")
    from statuses import JOB

    with tellask.System(target) as system:
        for session, deps in {"failed": "fail", "interrupted": "crash", "paused": "pause"}.items():
            assert completed(system.resume(JOB, session).result().get(WAIT)) == f"go by {deps}"


@only("sqlite to postgres")
def test_the_command_says_what_it_copied_and_no_password(route, project):
    source, target = route
    fill(source)
    done, again = (project.call("copy", "--from", source, "--to", target, *flags) for flags in ([], ["--json"]))
    shown = [name.replace(f":{PASSWORD}", "") for name in route]
    assert done.out.splitlines()[:2] == [f"copied {shown[0]} to {shown[1]}, and verified it", "sessions         7"]
    assert (done.status, again.status) == (0, 0)
    assert done.err.startswith("From now on use only one of the two stores")
    assert again.json.items() >= {"from": shown[0], "to": shown[1], "already_copied": True, "timers": 1}.items()


@pytest.mark.postgres
def test_a_role_with_the_documented_grants_copies_between_schemas(postgres, opened):
    source, target = fill(postgres.url(schema="granted1")), postgres.url(schema="granted2")
    opened(target).close()
    postgres.sql(f"""
        CREATE ROLE copier LOGIN PASSWORD '{PASSWORD}';
        GRANT USAGE ON SCHEMA granted1, granted2 TO copier;
        GRANT SELECT ON ALL TABLES IN SCHEMA granted1 TO copier;
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA granted2 TO copier
    """)
    copy_store(source.replace("tester", "copier"), target.replace("tester", "copier"))
    assert contents(target) == contents(source)
    assert put(opened(target), row("c"))[0] > 12


def many_sessions(store, size):
    for first in range(0, size, 100):
        names = [f"s{n}" for n in range(first, first + 100)]
        writers = map(Writer, [store] * 100, names, store.acquire(names))
        store.commit([writer.batch(2, marks=(("checkpoint", b"x" * 100),)) for writer in writers])
        store.edit([putting(row(name), receipt=("r", 9)) for name in names])
        store.release(*names)


def one_long_log(store, size):
    writer = Writer(store, "long")
    for n in range(size // 10):
        writer.append(300, marks=tuple((f"run:{n}:{k}", b"x" * 1000) for k in range(10)))
        store.edit([putting(row("long", b"x" * 1000), receipt=(f"{n}:{k}", 9)) for k in range(10)])


@pytest.mark.slow
@pytest.mark.parametrize("shape", [many_sessions, one_long_log])
def test_ten_times_the_store_takes_ten_times_the_work_and_the_same_memory(shape, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "PAGE_ROWS", 20)
    monkeypatch.setattr(tables, "PAGE_BYTES", 10_000)
    steps, connect = 0, Database._open

    def count(*_):
        nonlocal steps
        steps += 1

    def counting(*arguments):
        connection = connect(*arguments)
        connection.set_progress_handler(count, 100)
        return connection

    def cost(size):
        source = str(tmp_path / f"{size}.db")
        with closing(tellask.open_store(source)) as store:
            shape(store, size)
        before = steps
        # Python keeps up to 2,000 freed tuples of each size, which would be counted as memory in use.
        gc.disable()
        spare = [(n,) * width for width in range(1, 10) for n in range(2000)]
        del spare
        tracemalloc.start()
        sys.setprofile(count)
        try:
            copy_store(source, f"{source}.copy")
            return steps - before, tracemalloc.get_traced_memory()[1]
        finally:
            sys.setprofile(None)
            tracemalloc.stop()
            gc.enable()

    monkeypatch.setattr(Database, "_open", counting)
    (work, memory), (more_work, more_memory) = cost(100), cost(1000)
    assert more_work < 10.5 * work
    assert more_memory < 1.5 * memory
