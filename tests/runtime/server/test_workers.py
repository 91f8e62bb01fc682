"""`tellask serve --workers`."""

import os
import signal
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import WAIT
from support.servers import PROGRAM, Server, sse

STEPS = """
import asyncio, os

async def main(ctx, hang_in):
    pid = await ctx.step(os.getpid)
    await ctx.emit(pid)
    if os.getpid() == pid and hang_in:
        await asyncio.Event().wait()
    return os.getpid()

async def count(ctx, n):
    await ctx.set("n", total := ctx.state.get("n", 0) + n)
    return total

def broken():
    raise OSError("no database")
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "steps.py").write_text(STEPS)
    (tmp_path / "t.yaml").write_text(
        "root: main\nagents: {main: {kind: function, run: 'steps:main'}, counter: {kind: entity, agent: count},"
        " count: {kind: function, run: 'steps:count'}}"
    )
    return tmp_path


def started_by_worker(server):
    with server.new_client() as http:
        text = http.get("/metrics").text
    (family,) = [f for f in text_string_to_metric_families(text) if "runs_started" in f.name]
    return {int(sample.labels["worker"]): sample.value for sample in family.samples if not sample.labels["entity"]}


@pytest.mark.slow
def test_workers_share_a_port_and_a_store_and_one_that_dies_is_replaced(folder):
    with Server("t.yaml", "--workers", "2", "--no-a2a", "--grace", "0", cwd=folder) as server:
        while len(workers := started_by_worker(server)) < 2:
            pass
        answers = []
        for stopped in workers:  # So that the other has to take the connection.
            os.kill(stopped, signal.SIGSTOP)
            with server.new_client() as http:
                answers.append(http.post("/runs?wait=true", json={}).json()["output"])
            os.kill(stopped, signal.SIGCONT)
        assert answers == list(workers)[::-1]
        assert started_by_worker(server) == dict.fromkeys(workers, 1)
        asks = [
            server.http.post("/entities/counter/a/ask", json={"message": 1}, headers={"Connection": "close"})
            for _ in range(5)
        ]
        assert [each.json()["output"] for each in asks] == [1, 2, 3, 4, 5]

        with (
            server.new_client() as http,
            http.stream("POST", "/runs?stream=true", json={"session": "s", "input": True}) as run,
        ):
            victim = next(event["data"] for _, event in sse(run) if event["kind"] == "emitted")
        os.kill(victim, signal.SIGKILL)
        while victim in (workers := started_by_worker(server)) or len(workers) < 2:
            pass
        with server.new_client() as http, http.stream("GET", "/sessions/s/stream") as run:
            *_, (_, last) = sse(run)
        assert last["output"] in workers
        assert server.stop(signal.SIGTERM) == 0
    assert "Traceback" not in server.log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--store", "memory"], "needs a SQLite file"),
        (["--reload"], "not both"),
        (["--deps", "steps:broken"], "no database"),
        (["--deps", "steps:missing"], "missing"),
    ],
)
def test_a_server_that_cannot_start_says_why(folder, options, cause):
    command = [PROGRAM, "serve", "t.yaml", "--workers", "2", "--no-a2a", "--port", "0", *options]
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=2 * WAIT)
    assert (ended.returncode, cause in ended.stderr) == (2, True), ended.stderr
    assert ("Traceback" in ended.stderr) == ("steps:broken" in options)
