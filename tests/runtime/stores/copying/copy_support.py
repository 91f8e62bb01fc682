"""Stores to copy, and a reading of them that shares no code with the copy."""

from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from store_support import Writer, change, put, putting, row, sql

from tellask.actors.ports.listing import SessionQuery
from tellask.runtime.stores import open_store

GOLDEN = Path(__file__).parents[3] / "contract" / "golden"
ODD = "ten%3Aant:é \0 '{}' %s"


def only(*routes):
    """For a test in which the other routes would add nothing. The one between SQLite files always runs."""
    marked = (pytest.param(route, marks=pytest.mark.postgres) for route in routes)
    return pytest.mark.parametrize("route", ["sqlite to sqlite", *marked], indirect=True)


def fill(where):
    """A store with a row of every sort."""
    with closing(open_store(where)) as store:
        for n, status in enumerate([None, "running", "waiting", "completed"]):
            writer = Writer(store, f"s{9 - n}")
            writer.append(2, time=0.1 + n, status=status, topology=status and "t")
            writer.append(time=1e9 / (3 + n % 2), marks=(("sorted:0:r", b"%d" % n), ("", b"")))
        large = b'{"seq":1,"text":"%b"}' % ("é".encode() * 50_000)
        Writer(store, ODD).append(events=(large,), topology=ODD, marks=((ODD, bytes(range(256))), ("large", large)))
        Writer(store, "asleep").append(status="running", asleep=True, marks=tuple((f"k{n}", b"v") for n in range(6)))
        writer = Writer(store, "trimmed")
        writer.append(600, marks=tuple((f"state:{n}", b"x" * 900) for n in range(8)))
        store.trim("trimmed", writer.epoch, 290, ["state:0"])
        store.acquire(["never written"])

        put(
            store,
            row("b", b"1"),
            row(ODD, b"\0\xff" * 2000, name=ODD),
            row("b", b"2"),
            row("b", b"later", due=0.1 + 0.2),
        )
        put(store, row("b", kind="failed", name="f"), row("asleep", kind="signal", due=1e9 / 7, name="wake"))
        put(store, row("caller", kind="signal", topology="", due=5))
        change(store, block=("b", "t", True))
        change(store, block=("empty", "other", False))
        answers = store.edit([putting(row("c"), receipt=(f"{ODD}{n}", 1e9 / 3)) for n in range(5)])
        change(store, take=(("c", answers[0].position), ("c", put(store, row("c"))[0])))
    return where


def contents(where):
    def texts(statement):
        return sorted(
            tuple(v.decode() if isinstance(v, bytes) else v for v in found) for found in sql(where, statement)
        )

    with closing(open_store(where, create=False)) as store:
        everything = SessionQuery(prefix="", status=None, topologies=None, after=None, limit=1000)
        boxes = store.mailboxes("", "", 1000)
        return {
            "sessions": (infos := store.sessions("")),
            "recent": store.recent(everything) or infos,
            "events": [store.read(info.session, 0, 10**6) for info in infos],
            "marks": [
                (*at, store.mark(*at)) for at in texts("SELECT name, key FROM marks JOIN sessions ON id = session")
            ],
            "mailboxes": boxes,
            "rows": [store.rows(b.address, k, None, 1000) for b in boxes for k in ("message", "signal", "failed")],
            "due": store.due("t", 2e9, None, 1000),
            "receipts": texts("SELECT address, id, position FROM receipts") if boxes else [],
            "damage": store.find_damage(),
        }


def during(phase, act):
    """A copy's `progress` that acts once, when that phase has done its first events."""
    acts = [act]

    @contextmanager
    def progress(name, _):
        yield lambda _: name == phase and acts and acts.pop()()

    return progress
