"""A server gives up on a run that keeps killing its process, whatever the run logs while it waits."""

import asyncio

import pytest
from support import WAIT, events, forever, topology, wait_for_event

import tellask
from tellask.actors.log.events import encode_event


async def polls_with_a_timer(ctx, input):
    step = ctx.step(forever)
    while True:
        await ctx.wait([step], timeout=0.01)


async def polls_with_asyncio(ctx, input):
    await asyncio.wait([step := ctx.step(forever)], timeout=0.01)
    await step


def killed(log):
    store = tellask.open_store("memory")
    (lease,) = store.acquire(["s"])
    lines, name = tuple(map(encode_event, log)), log[0].topology
    batch = tellask.Batch(
        session="s", epoch=lease.epoch, first_seq=1, events=lines, time=0, status="running", topology=name
    )
    store.commit([batch])
    store.release("s")
    return store


@pytest.mark.logs_errors
@pytest.mark.parametrize(
    ("main", "kinds"),
    [(polls_with_a_timer, ["timer_fired"] * 3), (polls_with_asyncio, ["woken", "step_started", "step_started"])],
)
def test_timers_and_wakes_are_no_progress(main, kinds):
    agents, log = topology(main=main), []
    for kind in kinds:
        with tellask.System(killed(log) if log else "memory") as system:
            (system.resume(agents, "s") if log else system.start(agents, session="s")).accepted().get(WAIT)
            last = wait_for_event(system, "s", kind, 1 + sum(event.kind == kind for event in log))
            log = events(system, "s")[: last.seq]

    async def serve():
        async with tellask.System(killed(log)) as system, tellask.App(agents, system=system).lifespan(None):
            with system.subscribe("s", len(log)) as later:
                async for event in later:
                    if event.kind == "run_resumed" or getattr(event, "status", None) == "paused":
                        return event
        raise AssertionError("the system closed")

    assert asyncio.run(asyncio.wait_for(serve(), WAIT)).kind == "run_suspended"
