"""Real `tellask serve` processes on one store."""

import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import httpx
import pytest
from support import WAIT, check_log, completed, events, wait_for_event
from support.servers import PROGRAM, Server, sse

import tellask

FILE = Path(__file__).with_name("replicated.yaml")


def serve(stack, number, where, folder):
    with ThreadPoolExecutor(number) as pool:
        starting = [pool.submit(Server, FILE, "--no-a2a", "--store", where, cwd=folder) for _ in range(number)]
    started = [stack.enter_context(each.result()) for each in starting if not each.exception()]
    assert len(started) == number, [each.exception() for each in starting]
    return started


def start(server, session, wait=False, **plan):
    url = "/runs?wait=true" if wait else "/runs"
    return server.http.post(url, json={"session": session, "input": plan}).raise_for_status().json()


@pytest.mark.slow
def test_any_process_serves_any_request(shared, tmp_path):
    with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        owner, other = serve(stack, 2, shared, tmp_path)
        start(owner, "s", messages=2)
        second = pool.submit(start, other, "s", wait=True, steps=1)
        assert other.http.post("/sessions/s/send", json={"data": 0, "to": "nobody"}).status_code == 409
        with other.http.stream("GET", "/sessions/s/stream?until=never") as response:
            seqs = []
            for seq, event in sse(response):
                seqs.append(seq)
                if event["kind"] == "message_awaited":
                    assert not second.done()
                    other.http.post("/sessions/s/send", json={"data": "hello"}).raise_for_status()
                if event["kind"] == "run_finished":
                    break
        assert (seqs, event["output"]["heard"]) == (list(range(1, seq + 1)), ["hello", "hello"])
        assert second.result(WAIT)["output"]["workers"] == [other.process.pid]

        start(owner, "cancelled", messages=1)
        subprocess.run([PROGRAM, "cancel", "cancelled", "--store", shared], check=True, timeout=WAIT)
        assert owner.http.get("/sessions/cancelled").json()["status"] == "cancelled"


@pytest.mark.postgres
def test_every_accepted_run_finishes_when_one_of_three_replicas_is_killed_and_one_is_frozen(postgres, tmp_path):
    where, steps, enough = postgres.url(lease=3), 8, threading.Event()
    accepted, busy = [], threading.Barrier(4)

    def load(server):
        for n in count():
            if n == 10:
                busy.wait(WAIT)
            if enough.is_set():
                return
            session = f"load-{server.port}-{n}"
            try:
                start(server, session, wait=n % 4 == 3, steps=steps)
            except httpx.HTTPStatusError:
                continue
            except httpx.TransportError:
                return
            accepted.append(session)

    with ThreadPoolExecutor(3) as pool, ExitStack() as stack:
        killed, frozen, survivor = servers = serve(stack, 3, where, tmp_path)
        stack.callback(enough.set)
        watcher = stack.enter_context(tellask.System(where))
        held = {f"held-{server.port}-{n}": server for server in servers for n in range(10)}
        for session, server in held.items():
            start(server, session, steps=steps, hold_at=3)
        for session in held:
            wait_for_event(watcher, session, "emitted", 4)
        loads = [pool.submit(load, server) for server in servers]
        busy.wait(WAIT)
        frozen.process.send_signal(signal.SIGSTOP)
        killed.stop()
        for session, server in held.items():
            if server is not survivor:
                wait_for_event(watcher, session, "run_resumed")
        # The frozen replica wakes with runs that it believes to be its own, and at once tries to append to them.
        frozen.process.send_signal(signal.SIGCONT)
        (tmp_path / "go").touch()
        enough.set()
        for each in loads:
            each.result(WAIT)

        sessions = {info.session for info in watcher.sessions().get(WAIT)}
        assert sessions >= {*accepted, *held}
        for session in sessions:
            wait_for_event(watcher, session, "run_finished")
            workers = completed(watcher.status(session).get(WAIT))["workers"]
            log = events(watcher, session)
            check_log(log)
            assert [event.data for event in log if event.kind == "emitted"] == list(range(steps))
            if session in held:
                assert workers == [held[session].process.pid] * 4 + [survivor.process.pid] * 4
        assert start(frozen, "afterwards", wait=True, steps=1)["output"]["workers"] == [frozen.process.pid]
        assert "Traceback" not in frozen.log + survivor.log
