"""What the PostgreSQL store does beside other replicas, and when its connections or its server fail."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import WAIT, Gate, check_log, completed, events, topology
from support.postgres import PASSWORD

import tellask
from tellask import SessionBusy, StoreError
from tellask.actors.ports.store import Batch, Lease

pytestmark = pytest.mark.postgres


def batch(session, lease, seq=1):
    return Batch(session=session, epoch=lease.epoch, first_seq=seq, events=(b"%d" % seq,), time=1, status="running")


def running(store, session):
    (lease,) = store.acquire([session])
    assert store.commit([batch(session, lease)]) == [None]
    return lease


def eventually(condition):
    """For what the server or a heartbeat does in its own time, and tells nobody."""
    deadline = time.monotonic() + WAIT
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def backends(postgres, application, condition="true"):
    query = f"SELECT pid FROM pg_stat_activity WHERE application_name LIKE %s AND {condition}"
    return [pid for (pid,) in postgres.sql(query, application)]


def test_many_replicas_start_at_once_and_one_gets_the_session(postgres, opened):
    url, line = postgres.url(), threading.Barrier(12)

    def begin(_):
        line.wait(WAIT)
        store = opened(url)
        line.wait(WAIT)
        return store.acquire(["s"])[0]

    with ThreadPoolExecutor(line.parties) as pool:
        assert sum(isinstance(answer, Lease) for answer in pool.map(begin, range(line.parties))) == 1


def test_looking_makes_nothing(postgres):
    with pytest.raises(StoreError, match="does not exist"):
        tellask.open_store(postgres.url(schema="absent"), create=False)
    assert postgres.sql("SELECT FROM pg_namespace WHERE nspname = 'absent'") == []


def test_a_newer_format_and_another_programs_schema_are_refused(postgres, opened):
    opened(postgres.url(schema="newer"))
    postgres.sql("UPDATE newer.tellask_format SET version = 3; CREATE SCHEMA shop; CREATE TABLE shop.sessions ()")
    for schema, cause in {"newer": "format 3.*upgrade tellask", "shop": "another program's tables"}.items():
        with pytest.raises(StoreError, match=cause):
            tellask.open_store(postgres.url(schema=schema))


def test_a_role_needs_only_the_rights_that_the_docs_name(postgres, opened):
    url = postgres.url(schema="granted")
    theirs = url.replace("tester", "worker")
    postgres.sql(f"CREATE ROLE worker LOGIN PASSWORD '{PASSWORD}'; ALTER ROLE worker SET synchronous_commit = off")
    with pytest.raises(StoreError, match="permission denied"):
        opened(theirs)
    opened(url)
    postgres.sql("GRANT USAGE ON SCHEMA granted TO worker")
    postgres.sql("GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA granted TO worker")
    store = opened(theirs)
    lease = running(store, "s")
    store.post("s", b"mail")
    assert (store.collect(["s"]), store._client.read("SHOW synchronous_commit")) == ([("s", b"mail")], [("on",)])
    store.delete("s", lease.epoch)
    postgres.sql("CREATE SCHEMA given AUTHORIZATION worker")
    running(opened(theirs.replace("granted", "given")), "s")


def test_no_password_is_shown(postgres, opened):
    assert PASSWORD not in repr(opened(postgres.url()))
    for url in (
        postgres.url().replace(PASSWORD, "hunter3"),
        postgres.url(nonsense=1),
        postgres.url(password="hunter3"),
    ):
        with pytest.raises(StoreError, match="cannot open the store postgresql://tester@127") as caught:
            tellask.open_store(url)
        assert "hunter" not in str(caught.value)
        assert "\n" not in str(caught.value)


def test_thousands_of_sessions_take_three_connections_and_two_locks(postgres, opened):
    store, names = opened(postgres.url(application_name="wide")), [f"s{n}" for n in range(5000)]
    assert store.commit(list(map(batch, names, store.acquire(names)))) == [None] * len(names)
    assert len(store.sessions("", "running")) == len(names)
    eventually(lambda: len(backends(postgres, "wide")) == 3)
    locks = (
        "SELECT FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE locktype = 'advisory' AND application_name = %s"
    )
    assert len(postgres.sql(locks, "wide")) == 2
    store.close()
    assert not [thread for thread in threading.enumerate() if thread.name in ("tellask-presence", "tellask-hints")]
    eventually(lambda: not backends(postgres, "wide"))


def test_replicas_that_fight_for_the_same_sessions_neither_deadlock_nor_lose_an_append(postgres, opened):
    url, names = postgres.url(), [f"s{n}" for n in range(30)]

    def fight(seed):
        store, shuffle, stale, appended = opened(url), random.Random(seed), {}, 0
        for _ in range(40):
            wanted = shuffle.sample(names, 20)
            won = {n: lease for n, lease in zip(wanted, store.acquire(wanted), strict=True) if isinstance(lease, Lease)}
            batches = {name: batch(name, lease, lease.last_seq + 1) for name, lease in won.items()}
            both = stale | batches
            answers = store.commit(list(both.values()))
            assert {name for name, answer in zip(both, answers, strict=True) if answer is None} == set(won)
            store.release(*won)
            stale, appended = both, appended + len(won)
        return appended

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(fight, range(4))) == sum(opened(url).ends(names).values())


def test_a_commit_or_a_post_gives_the_other_replicas_a_hint(postgres, opened):
    url, hints = postgres.url(), threading.Semaphore(0)
    writer, reader = opened(url), opened(url)
    reader.hint(hints.release, True)
    for change in (lambda: None, lambda: running(writer, "s"), lambda: writer.post("s", b""), postgres.terminate):
        change()
        assert hints.acquire(timeout=WAIT)


def test_after_a_lost_connection_it_takes_back_only_what_nobody_else_took(postgres, opened):
    url = postgres.url(lease=3600)
    old, new = opened(f"{url}&application_name=old"), opened(url)
    kept, lost = running(old, "kept"), running(old, "lost")
    with old._locks._database.guard:
        postgres.terminate("old")
        assert [info.status for info in new.sessions("")] == ["interrupted", "interrupted"]
        (taken,) = new.acquire(["lost"])
    eventually(lambda: new.info("kept").status == "running")
    assert list(map(type, old.commit([batch("kept", kept, 2), batch("lost", lost, 2)]))) == [type(None), SessionBusy]
    new.post("lost", b"mail")
    assert (old.collect(["lost"]), new.collect(["lost"])) == ([], [("lost", b"mail")])
    old.release("lost")
    assert (new.info("lost").status, new.commit([batch("lost", taken, 2)])) == ("running", [None])


def test_a_release_that_fails_leaves_the_session_free_and_the_others_held(postgres, opened):
    url = postgres.url(schema="stuck", timeout=1)
    store, other = opened(url), opened(url)
    running(store, "released")
    running(store, "kept")
    with postgres.connect() as blocker, blocker.transaction():
        blocker.execute("SELECT FROM stuck.sessions WHERE name = 'released' FOR UPDATE")
        store.release("released")
    eventually(lambda: [info.session for info in other.sessions("", "interrupted")] == ["released"])


def test_a_commit_that_is_cut_off_is_an_error_and_is_not_tried_again(postgres, opened):
    store = opened(postgres.url(schema="cut"))
    lease = running(store, "s")
    with ThreadPoolExecutor(1) as pool, postgres.connect() as blocker, blocker.transaction():
        blocker.execute("SELECT FROM cut.sessions FOR UPDATE")
        commit = pool.submit(store.commit, [batch("s", lease, 2)])
        eventually(lambda: backends(postgres, "tellask store", "wait_event_type = 'Lock'"))
        postgres.terminate("tellask store")
        assert isinstance(commit.exception(WAIT), StoreError)
    assert store.read("s", 0, 9) == [b"1"]


def test_a_server_that_is_stopped_hangs_no_call(postgres, opened):
    store = opened(postgres.url(timeout=1, application_name="patient"))
    (backend,) = backends(postgres, "patient")
    os.kill(backend, signal.SIGSTOP)
    try:
        with pytest.raises(StoreError, match="did not answer"):
            store.info("s")
        assert store.info("s") is None
    finally:
        os.kill(backend, signal.SIGCONT)


@pytest.mark.parametrize("fault", ["terminate", "fast", "immediate"])
def test_a_run_that_appends_nothing_during_a_fault_just_goes_on(postgres, fault):
    gate = Gate()
    with tellask.System(postgres.url()) as system:
        run = system.start(topology(main=gate.wait), session="s")
        gate.reached()
        postgres.terminate() if fault == "terminate" else postgres.restart(fault)
        gate.open()
        completed(run.result().get(WAIT))


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_a_restart_under_load_loses_nothing_acknowledged_and_leaves_runs_resumable(postgres, mode):
    acknowledged, under_way, back = {}, threading.Semaphore(0), threading.Event()

    async def main(ctx, input):
        n, replayed = 0, acknowledged.get(ctx.session, 0)
        while not back.is_set() or n < replayed + 5:
            await ctx.emit(n)
            n += 1
            acknowledged[ctx.session] = max(n, replayed)
            if n == 5:
                under_way.release()
        return n

    team = topology(main=main)
    with tellask.System(postgres.url()) as system:
        runs = [system.start(team, session=f"s{n}") for n in range(20)]
        assert all(under_way.acquire(timeout=WAIT) for _ in runs)
        postgres.stop(mode)
        try:
            results = [run.result().get(WAIT) for run in runs]
        finally:
            postgres.start()
            back.set()
        assert {(result.status, result.error.type) for result in results} == {("interrupted", "StoreError")}
        for run in runs:
            assert len(events(system, run.session, "emitted")) >= acknowledged[run.session]
            total = completed(system.resume(team, run.session).result().get(WAIT))
            assert [event.data for event in events(system, run.session, "emitted")] == list(range(total))
            check_log(events(system, run.session))


FORKER = """
import os, sys, tellask
from tellask.actors.ports.store import Batch

store = tellask.open_store(sys.argv[1])
(lease,) = store.acquire(["parent"])
store.commit([Batch(session="parent", epoch=lease.epoch, first_seq=1, events=(b"1",), time=1, status="running")])
if not os.fork():
    store.release("parent")
    store.close()
    os._exit(0)
os.wait()
if not os.fork():
    print(store.info("parent").status, *(type(a).__name__ for a in store.acquire(["parent", "child"])), flush=True)
    sys.stdin.read()
    os._exit(0)
sys.stdin.read()
"""


def test_after_a_fork_the_locks_stay_with_the_parent_and_end_with_it(postgres, opened):
    url, pipe = postgres.url(lease=3600), subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", FORKER, url], stdin=pipe, stdout=pipe, text=True) as parent:
        assert parent.stdout.readline() == "running SessionBusy Lease\n"
        parent.kill()
        store = opened(url)
        eventually(lambda: store.info("parent").status == "interrupted")
        assert list(map(type, store.acquire(["parent", "child"]))) == [Lease, SessionBusy]


def test_a_store_that_is_left_open_keeps_no_process_alive(postgres):
    program = "import sys, tellask; s = tellask.open_store(sys.argv[1]); s.acquire(['s']); s.post('s', b'')"
    done = subprocess.run([sys.executable, "-c", program, postgres.url()], timeout=WAIT, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
