"""Pages and buffers are bounded in bytes, so a log of large events takes no more memory than one of small events."""

import os
from contextlib import redirect_stdout
from itertools import islice

import pytest
from store_support import Writer
from support import WAIT, topology
from support.capped import capped

import tellask
from tellask.cli import main

MB = 1 << 20


def test_a_store_says_how_many_events_fit_into_a_page(store):
    writer = Writer(store, "s")
    for size in 10, 100, 100, 100, 10:
        writer.append(events=(b"7" * size,))
    fitting = [store.fitting("s", *each) for each in [(0, 9, 1), (0, 9, 110), (0, 9, 111), (0, 2, 999), (2, 9, 200)]]
    assert fitting == [1, 2, 3, 2, 2]
    assert store.fitting("s", 0, 9, 999) == store.fitting("s", 5, 9, 1) == store.fitting("none", 0, 9, 1) == 9
    store.trim("s", writer.epoch, 2, [])
    assert store.fitting("s", 0, 9, 200) == 2


async def chatter(ctx, count):
    for number in range(count):
        await ctx.emit(f"{number:04}" + "x" * MB)
    await ctx.receive()


def write_and_read(where, count):
    """A subscriber is idle while the log is written, and is then one of several who read it all."""
    with tellask.System(where, cache_seconds=0) as system:
        with system.subscribe("s") as idle:
            end = system.start(topology(chatter=chatter), count, session="s").result().get().seq
            numbers = [int(event.data[:4]) for event in islice(idle, end) if event.kind == "emitted"]
        status = system.status("s").get().status
        assert len(system.events("s", 5, 12).get(WAIT)) == 12
        unread = system.subscribe("s")
    with pytest.raises(tellask.SystemClosed, match="the rest is in the log"):
        for _ in unread:
            pass
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        main(["log", "s", "--store", where], standalone_mode=False)
    return status, numbers


@pytest.mark.parametrize(
    ("shared", "count"),
    [pytest.param("sqlite", 600, marks=pytest.mark.slow), pytest.param("postgres", 200, marks=pytest.mark.postgres)],
    indirect=["shared"],
)
def test_hundreds_of_events_of_a_megabyte_are_read_in_bounded_memory(shared, count):
    assert capped(write_and_read, shared, count, megabytes=300, cpu_seconds=90) == ("waiting", list(range(count)))
