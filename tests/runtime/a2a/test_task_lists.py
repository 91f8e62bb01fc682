"""`ListTasks` gives the same from the store's index as from the logs, and it and `GET /sessions` cost a page."""

import sys
from contextlib import closing
from itertools import product
from pathlib import Path

import pytest
from starlette.testclient import TestClient
from support import WAIT, HookedStore, finish
from support.capped import capped
from support.postgres import copy_format_1

import tellask
from tellask.actors.log.run_index import Position, RunEntry
from tellask.actors.ports.store import Batch
from tellask.runtime.server import run_list
from tellask.runtime.stores import MemoryStore

GOLDEN = Path(__file__).parents[2] / "contract" / "golden" / "statuses1.db"
STATES = [None, *(f"TASK_STATE_{each}" for each in ("COMPLETED", "FAILED", "INPUT_REQUIRED", "WORKING", "REJECTED"))]


async def work(ctx, verb):
    if verb == "fail":
        raise ValueError
    return (await ctx.receive()).data if verb == "wait" else verb


def named(name):
    agents = {"main": tellask.Function(run=work), "box": tellask.Entity(agent="main")}
    return tellask.Topology(name=name, root="main", agents=agents)


ONE, OTHER = named("one"), named("other")


async def tenant_a(request):
    return "a"


async def not_hidden(request, action, session):
    return "hidden" not in session


def serving(store, *topologies, **options):
    app = tellask.App(*topologies or (ONE, OTHER), system=tellask.System(store), max_resuming=0, grace=0, **options)
    return TestClient(app, headers={"A2A-Version": "1.0"})


def page_of(http, **params):
    params = {name: value for name, value in params.items() if value}
    return http.post("/", json={"jsonrpc": "2.0", "id": 1, "method": "ListTasks", "params": params}).json()["result"]


def all_of(http, **params):
    pages = [page_of(http, pageSize=4, **params)]
    while token := pages[-1].get("nextPageToken"):
        pages.append(page_of(http, pageSize=4, pageToken=token, **params))
    tasks = [task for page in pages for task in page.get("tasks", ())]
    assert {page.get("totalSize", 0) for page in pages} == {len(tasks)}
    return tasks


@pytest.mark.parametrize(
    ("options", "count"),
    [({}, 14), ({"tenant": tenant_a}, 8), ({"tenant": tenant_a, "authorize": not_hidden}, 6)],
    ids=["all", "a tenant", "authorized"],
)
def test_the_index_gives_what_the_logs_do(shared, options, count):
    with closing(tellask.open_store(shared)) as store:
        with tellask.System(store) as system:
            for verb, session in product(("fail", "ok"), ("a:s", "a:hidden", "b:s", "plain", "a:deleted")):
                finish(system, ONE, verb, session=session)
            finish(system, OTHER, "ok", session="a:s")
            for session in "a:s", "b:s", "plain":
                finish(system, ONE, "wait", session=session)
            system.fork("a:s", into="a:fork").get(WAIT)
            system.attach(ONE, "plain").send("go").get(WAIT)
            system.entity(ONE, "box", 1, tenant="a").ask("ok").get(WAIT)
            system.delete("a:deleted").get(WAIT)
            system.idle().get(WAIT)
        listings = []
        for each in store, HookedStore(store):
            rooted = [tellask.Topology(name=t.name, agents={"main": t.agents["main"]}) for t in (ONE, OTHER)]
            with serving(each, *rooted, **options) as http:
                since = all_of(http)[count // 2]["status"]["timestamp"]
                listings.append([all_of(http, status=state) for state in STATES])
                listings[-1].append(all_of(http, statusTimestampAfter=since))
    assert len(listings[0][0]) == count
    assert listings[0] == listings[1]


def test_the_first_releases_runs_are_indexed_once_and_listed_as_before(shared):
    with closing(tellask.open_store(copy_format_1(GOLDEN, shared))) as store:
        job = tellask.Topology(name=store.info("failed").topology, agents={"main": tellask.Function(run=work)})
        with serving(store, job) as http:
            before = all_of(http)
            assert (len(before), store.unindexed("", 100)) == (6, None)
        store.require_mailboxes()
        assert len(store.unindexed("", 100)) == 7
        with serving(store, job) as http:
            assert all_of(http) == before
        assert not store.unindexed("", 100)


def test_with_authorize_only_the_latest_tasks_are_counted(store, monkeypatch):
    monkeypatch.setattr(run_list, "MAX_COUNTED_BY_HOST", 3)
    with serving(store, authorize=not_hidden) as http:
        for _ in range(5):
            http.post("/runs?wait=true", json={"topology": "one"})
        assert (page_of(http, pageSize=1)["totalSize"], len(page_of(http)["tasks"])) == (3, 5)


class CountingStore(MemoryStore):
    """Counts the lines that its listings and reads run."""

    lines = 0

    def __getattribute__(self, name):
        method = super().__getattribute__(name)
        if name not in ("recent", "sessions", "sorted_marks", "count_marks", "unindexed", "read", "mark"):
            return method

        def count(*_):
            self.lines += 1
            return count

        def counted(*arguments):
            before = sys.gettrace()
            sys.settrace(count)
            try:
                return method(*arguments)
            finally:
                sys.settrace(before)

        return counted


def work_of_listings(size):
    store, counts = CountingStore(), {}
    with tellask.System(store) as system:
        for verb in "fail", "ok":
            finish(system, ONE, verb, session="a:old")
        for session in [f"{'a' if n < 20 else 'b'}:{n}" for n in range(size)]:
            system.start(ONE, "ok", session=session)
        system.idle().get(WAIT)
    for name, options in {"all": {}, "tenant": {"tenant": tenant_a}}.items():
        with serving(store, **options) as http:
            token = page_of(http, pageSize=10)["nextPageToken"]
            for n, listing in enumerate(
                [
                    lambda: http.get("/sessions?limit=10").json()["sessions"],
                    lambda: http.get("/sessions?limit=10&status=completed&offset=10").json()["sessions"],
                    lambda: page_of(http, pageSize=10)["tasks"],
                    lambda: page_of(http, pageSize=10, pageToken=token)["tasks"],  # noqa: B023
                    lambda: page_of(http, status="TASK_STATE_FAILED")["tasks"],
                ]
            ):
                store.lines = 0
                assert listing()
                counts[name, n] = store.lines
    return counts


@pytest.mark.slow
def test_listings_cost_the_same_among_ten_times_the_sessions():
    small, large = work_of_listings(150), work_of_listings(1500)
    assert {name: (small[name], large[name]) for name in small if large[name] > 1.5 * small[name]} == {}


def add_old_sessions(where, count):
    """They have no real logs, so a listing that read one would fail."""

    def batch(session, lease):
        marks = tuple(RunEntry(Position(1000, f"{session}:r"), "one", "completed").marks())
        fields = {"first_seq": 1, "events": (b"{}",), "time": 1.0, "status": "completed", "topology": "one"}
        return Batch(session=session, epoch=lease.epoch, marks=marks, **fields)

    with closing(tellask.open_store(where)) as store:
        for start in range(0, count, 500):
            sessions = [f"old{n}" for n in range(start, start + 500)]
            store.commit(list(map(batch, sessions, store.acquire(sessions))))
            store.release(*sessions)


def latest_pages(where):
    with tellask.System(where) as system:
        for _ in range(11):
            finish(system, ONE, "ok")
    with serving(where) as http:
        for _ in range(50):
            sessions = http.get("/sessions?limit=10").json()["sessions"]
        tasks = page_of(http, pageSize=10)
    return len(sessions), len(tasks["tasks"]), tasks["totalSize"]


@pytest.mark.slow
def test_pages_among_50000_sessions_fit_under_a_cap(tmp_path):
    add_old_sessions(where := str(tmp_path / "s.db"), 50_000)
    assert capped(latest_pages, where) == (10, 10, 50_011)
