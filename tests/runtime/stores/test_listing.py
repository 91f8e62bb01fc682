"""A page of sessions, or of sorted marks, is the same as the full listing gives, and costs no more in a large store."""

import random
from itertools import product
from typing import get_args

import pytest
from store_support import Writer
from support import WAIT, HookedStore
from test_mailbox_cost import counting

import tellask
from tellask.actors.ports.store import Status
from tellask.runtime.stores.memory import listing as memory
from tellask.runtime.stores.postgres import listing as postgres
from tellask.runtime.stores.sqlite import listing as sqlite

STATUSES = get_args(Status)
TENANTS = ("", "a:", "ab:", "é:")


def write(store, fields_by_session):
    leases = store.acquire(list(fields_by_session))
    writers = [Writer(store, session, lease) for session, lease in zip(fields_by_session, leases, strict=True)]
    assert not any(store.commit([each.batch(**fields_by_session[each.session]) for each in writers]))
    store.release(*fields_by_session)


def churn(store, rng):
    """Sessions in every status, many with the same time, of which some have changed or gone."""
    names = [f"{tenant}{letter}{n}" for tenant in TENANTS for letter in "xy" for n in range(12)]
    for _ in range(3):
        choices = {"status": (*STATUSES, None), "topology": ("t", "u", None), "time": (1, 2, 3.5, 4), "asleep": (0, 1)}
        fields = {name: {key: rng.choice(each) for key, each in choices.items()} for name in rng.sample(names, 60)}
        write(store, fields)
        for name in rng.sample(names, 5):
            store.delete(name, Writer(store, name).epoch)
            store.release(name)
    store.acquire(rng.sample(names, 40))


@pytest.mark.parametrize("indexed", [True, False], ids=["indexed", "with the first release's methods"])
def test_pages_add_up_to_the_full_listing(store, monkeypatch, indexed):
    for module in memory, sqlite, postgres:
        monkeypatch.setattr(module, "FEW_MATCHES", 5)
    churn(store, random.Random(1))
    with tellask.System(store if indexed else HookedStore(store)) as system:
        for status, prefix, topologies in product((None, *STATUSES), ("", "a", "a:", "é:x", "a:y1"), (None, ["t"])):
            found = []
            while page := system.sessions(
                status, prefix, topologies=topologies, after=found[-1] if found else None, limit=7
            ).get(WAIT):
                assert len(page) <= 7
                found += page
            assert found == [each for each in store.sessions(prefix, status) if not topologies or each.topology != "u"]


def test_sorted_marks_follow_their_sessions_commits_and_deletion(store):
    write(store, {name: {"marks": (("sorted:1", name.encode()), ("plain", b"b"))} for name in "abcdef"})
    write(store, {"b": {"marks": (("sorted:1", b"x"), ("sorted:2", b"y"))}})
    store.delete("c", Writer(store, "c").epoch)
    ranges = [(b"a", b"f"), (b"x", b"z"), (b"z", b"a")]
    for limit, values in {2: b"dexy", 9: b"adexy"}.items():
        assert b"".join(sorted(store.sorted_marks(ranges, limit))) == values
        assert store.count_marks(ranges, limit) == len(values)
    assert list(store.unindexed("", 10)) == []


def grow(store, numbers):
    def fields(n):
        return {"status": "completed", "topology": "t", "time": n, "marks": (("sorted:1", b"%06d" % n),)}

    for start in range(0, len(numbers), 500):
        write(store, {f"big:s{n}": fields(n) for n in numbers[start : start + 500]})


def work_of_each_page(store):
    counts, usual = {}, {"prefix": "", "status": None, "topologies": ("t",), "after": None, "limit": 10}
    queries = {
        "all": {},
        "a later page": {"after": (500, "big:s500")},
        "a large tenant": {"prefix": "big:"},
        "a small tenant": {"prefix": "small:"},
        "a rare status": {"status": "failed"},
        "a rare status of a tenant": {"prefix": "big:", "status": "failed"},
        "interrupted": {"status": "interrupted"},
        "running": {"status": "running"},
        "a common prefix": {"prefix": "big:s"},
        "a rare prefix": {"prefix": "big:old"},
    }
    for name, fields in queries.items():
        query = tellask.SessionQuery(**usual | fields)
        with counting(store, counts.setdefault(name, [])):
            page = store.recent(query)
            page = store.sessions(query.prefix, query.status) if page is None else page
        assert page or name == "running"
    with counting(store, counts.setdefault("marks", [])):
        assert len(store.sorted_marks([(b"", b"9"), (b"", b"000500")], 10)) == 20
        assert store.count_marks([(b"", b"9")], 100) == 100
        assert not store.unindexed("", 10)
    return {name: count for name, (count,) in counts.items()}


@pytest.mark.parametrize(
    "new_store",
    [
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("memory", "sqlite")),
        pytest.param("postgres", marks=pytest.mark.postgres),
    ],
    indirect=True,
)
def test_a_page_costs_the_same_among_ten_times_the_sessions(store):
    for _ in range(3):  # PostgreSQL keeps the plans that it makes for empty tables.
        for prefix in "", "big:":
            store.recent(tellask.SessionQuery(prefix=prefix, status=None, topologies=("t",), after=None, limit=10))
    old = {"small:a": "completed", "big:old": "failed", "big:cut": "running"}
    write(store, {name: {"status": status, "topology": "t", "time": 0} for name, status in old.items()})
    grow(store, range(1, 1201))
    small = work_of_each_page(store)
    grow(store, range(1201, 12001))
    large = work_of_each_page(store)
    assert {name: (small[name], large[name]) for name in small if large[name] > 1.5 * small[name] + 20} == {}
