"""Streaming maps in forks, in entities' handlers, behind a server, and in a process that is killed."""

import json
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from starlette.testclient import TestClient
from stream_support import Results, Rows, streaming
from support import WAIT, HookedStore, check_log, completed, events, finish
from support.checkpoints import at_small_scale
from support.entities import Handler, check_logs, entities

import tellask
from tellask import Function, Map, StateKey
from tellask.testing import VirtualClock, replay, simulate


async def double(ctx, number):
    return 2 * number


async def fails_at_one(ctx, number):
    return await ctx.step(lambda: 1 // (number - 1))


def test_a_fork_goes_on_from_the_middle_with_keys_of_its_own(system):
    first, second = Results(), Results()
    with at_small_scale():
        finish(system, streaming(double, Rows(12, every=5), first, max_concurrency=2), session="s")
        middle = events(system, "s", "item_finished")[8].seq
        system.fork("s", middle, into="f").get(WAIT)
        completed(system.resume(streaming(double, Rows(12, every=5), second), "f").result().get(WAIT))
    delivered = sum(event.count for event in events(system, "s", "items_delivered") if event.seq < middle)
    assert second.once == first.once[delivered:]
    assert {call[0] for call in first.calls}.isdisjoint(call[0] for call in second.calls)
    check_log(events(system, "f"))


def test_an_entitys_handler_streams_in_each_of_its_runs_and_its_log_is_trimmed():
    results = Results()

    async def main(ctx, input):
        return [await ctx.ask("box", [1, 2, 3], key="a") for _ in range(2)]

    agents = entities(
        "main",
        state={"total": StateKey(reduce="sum")},
        main=Function(run=main, asks=["box"]),
        box=Handler(Map(agent="work", sink=results.coroutine), keep=100),
        work=Function(run=double, save_as="total"),
    )
    with at_small_scale(), tellask.System("memory", clock=(clock := VirtualClock())) as system:
        for _ in range(2):
            run = system.start(agents, session="s")
            clock.advance(1000).get(WAIT)
            assert completed(run.result().get(WAIT)) == [{"items": 3, "failed": 0}] * 2
        (box,) = (info for info in system.sessions().get(WAIT) if info.session != "s")
        assert (box.trimmed > 0, system.status(box.session).get(WAIT).state) == (True, {"total": 48})
        assert replay(agents, recorded=(system, box.session)).runs
        check_logs(system)
    assert results.once == [(0, 2), (1, 4), (2, 6)] * 4
    assert simulate(agents, seeds=2).compared == 2


def test_a_server_runs_it_and_gives_no_traceback_in_a_retried_items_history():
    results = Results()
    agents = streaming(fails_at_one, Rows(3), results, join="settled")
    system = tellask.System("memory")
    with TestClient(tellask.App(agents, system=system, grace=0), base_url="http://localhost") as http:
        assert http.post("/runs?wait=true", json={"session": "s"}).json()["output"] == {"items": 3, "failed": 1}
        http.post("/sessions/s/resume?wait=true", json={"retry_failed": True}).raise_for_status()
        (logged,), served = events(system, "s", "item_retried"), http.get("/sessions/s/events").json()["events"]
        assert any(b"Traceback" in bytes(line) for line in logged.history)
        assert (len(served[logged.seq - 1]["history"]), "Traceback" in json.dumps(served)) == (
            len(logged.history),
            False,
        )

        message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "go"}]}
        call = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}
        task = http.post("/", json=call, headers={"A2A-Version": "1.0"}).json()["result"]["task"]
        assert task["artifacts"][0]["parts"][0]["data"] == {"items": 3, "failed": 1}
    assert [index for index, _ in results.once] == [0, 1, 2, 1, 0, 1, 2]


KILLED = """
import os, signal, sys
import tellask
from stream_support import Rows, streaming
from support.checkpoints import at_small_scale

def sink(ctx, result):
    print(ctx.idempotency_key, ctx.index, result, flush=True)
    if ctx.index == 80:
        os.kill(os.getpid(), signal.SIGKILL)

with at_small_scale(), tellask.System(sys.argv[1]) as system:
    agents = streaming(lambda ctx, number: 2 * number, Rows(100, every=1), sink, max_concurrency=8)
    system.start(agents, session="s").result().get()
"""


@pytest.mark.postgres
def test_a_killed_process_is_resumed_from_its_checkpoint_in_postgres(postgres):
    where, here = postgres.url(lease=2), Path(__file__).parent
    env = {"PYTHONPATH": f"{here}:{here.parents[2]}"}
    killed = subprocess.run([sys.executable, "-c", KILLED, where], capture_output=True, env=env, timeout=WAIT)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    rows, results = Rows(100, every=1), Results()
    results.calls += [
        (key, int(n), int(result)) for key, n, result in map(str.split, killed.stdout.decode().splitlines())
    ]
    with closing(tellask.open_store(where)) as inner, tellask.System(store := HookedStore(inner)) as system:
        while (status := system.status("s").get(WAIT)).status == "running":
            pass
        store.events_read = 0
        completed(system.resume(streaming(double, rows, results), "s").result().get(WAIT))
        assert store.events_read < status.seq / 2
        check_log(events(system, "s"))
    assert (results.once, min(rows.given, default=100) > 80) == ([(n, 2 * n) for n in range(100)], True)
