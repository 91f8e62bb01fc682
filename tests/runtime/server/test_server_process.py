"""`tellask serve` as a real process: dropped clients, restarts, signals and crashes."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pytest
from support import WAIT, check_log, events, wait_for_event
from support.provider import Provider
from support.servers import PROGRAM, Server, sse

import tellask

WORK = Path(__file__).with_name("work.yaml")


def serve(folder, *options, **more):
    return Server(WORK, "--store", "runs.db", "--no-a2a", *options, cwd=folder, **more)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, env={"SHOP_API_KEY": "sk-very-secret"}) as server:
        yield server


def start(server, session, *plan, **query):
    response = server.http.post("/runs", json={"session": session, "input": plan}, params=query)
    assert response.status_code == 200, response.text
    return response.json()


def stopped(server, session):
    return server.http.get(f"/sessions/{session}", params={"wait": True}).json()


def streamed(server, session, last=None, **query):
    headers = {} if last is None else {"Last-Event-ID": str(last)}
    with server.http.stream("GET", f"/sessions/{session}/stream", headers=headers, params=query) as response:
        assert response.status_code == 200
        yield from sse(response)


def gate(folder, name):
    os.mkfifo(folder / name)
    return folder / name


def stored(folder, session, kind=None):
    with tellask.System(folder / "runs.db") as system:
        log = events(system, session)
    check_log(log)
    return [event for event in log if kind in (None, event.kind)]


def test_a_client_that_drops_after_two_events_gets_the_rest_and_the_run_outlives_it(server, folder):
    fifo = gate(folder, "dropped")
    start(server, "dropped", ["emit", 3], ["gate", "dropped"], ["emit", 3])
    first = list(islice(streamed(server, "dropped"), 2))
    fifo.write_text("open")
    seen = first + list(streamed(server, "dropped", last=2))
    assert [id for id, _ in seen] == [event["seq"] for _, event in seen] == [e.seq for e in stored(folder, "dropped")]
    assert seen[-1][1]["output"] == ["open"]
    assert server.http.get("/sessions/dropped/stream", headers={"Last-Event-ID": str(len(seen))}).status_code == 204


@pytest.mark.slow
def test_a_client_gets_the_rest_from_a_server_that_was_killed_and_resumes_the_run_by_itself(tmp_path):
    with serve(tmp_path) as server:
        start(server, "s", ["emit", 3], ["wait for file", "go"], ["emit", 3])
        first = list(islice(streamed(server, "s"), 2))
    (tmp_path / "go").touch()
    with serve(tmp_path) as server:
        seen = first + list(streamed(server, "s", last=2))
    assert [id for id, _ in seen] == [event.seq for event in stored(tmp_path, "s")]
    assert (len(stored(tmp_path, "s", "emitted")), seen[-1][1]["status"]) == (6, "completed")


def resident_mb(server):
    return int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_a_subscriber_that_never_reads_holds_up_nobody_and_takes_bounded_memory(server):
    start(server, "flood", ["receive", None], ["emit", 100_000], wait=True)
    before = resident_mb(server)
    with socket.create_connection(("127.0.0.1", server.port)) as deaf:
        deaf.sendall(b"GET /sessions/flood/stream HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert deaf.recv(12) == b"HTTP/1.1 200"
        reader = streamed(server, "flood")
        ids = [next(reader)[0]]
        server.http.post("/sessions/flood/send", json={"data": "go"})
        ids += [id for id, _ in reader]
        assert ids == list(range(1, stopped(server, "flood")["seq"] + 1))
        assert len(ids) > 100_000
        # The events are 62 MB as JSON, and several times that as objects.
        assert resident_mb(server) - before < 62


@pytest.mark.parametrize(("plan", "wait"), [(["hang", None], False), (["receive", None], True)])
def test_cancelling_a_running_or_waiting_run_gives_one_durable_final_state(server, folder, plan, wait):
    session = f"cancel-{plan[0]}"
    assert start(server, session, plan, wait=wait)["status"] == ("waiting" if wait else "running")
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda _: server.http.post(f"/sessions/{session}/cancel").json()["status"], range(4))
    assert list(answers) == ["cancelled"] * 4
    assert [event.status for event in stored(folder, session, "run_finished")] == ["cancelled"]


def test_cancelling_a_run_that_is_just_finishing_answers_with_the_one_state_that_the_log_has(server, folder):
    for n in range(20):
        session = f"finishing-{n}"
        start(server, session, ["receive", None], ["emit", n % 4], wait=True)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(server.http.post, f"/sessions/{session}/send", json={"data": n})
            answer = server.http.post(f"/sessions/{session}/cancel").json()["status"]
        assert [event.status for event in stored(folder, session, "run_finished")] == [answer]


def test_errors_that_reach_a_client_hold_no_key_and_no_traceback_though_the_log_has_that(server, folder):
    status = start(server, "leak", ["raise", None], wait=True)
    assert status["error"] == {
        "type": "OSError",
        "message": "... was refused by postgres://shop:...@db/shop",
        "branch": "main",
    }
    sent = server.http.get("/sessions/leak/events").text + server.http.get("/sessions/leak/stream").text
    assert not [word for word in ("Traceback", "served.py", "sk-very-secret", "hunter2") if word in sent]
    assert "served.py" in stored(folder, "leak", "run_finished")[0].error.traceback


@pytest.mark.slow
def test_sigterm_lets_a_call_finish_ends_the_streams_and_the_next_server_goes_on(tmp_path):
    fifo = gate(tmp_path, "fifo")
    with serve(tmp_path) as server:
        start(server, "s", ["gate", "fifo"], ["emit", 1])
        stream = streamed(server, "s")
        seen = [next(stream)]
        with fifo.open("w") as opening:  # The step has begun.
            server.process.send_signal(signal.SIGTERM)
            while server.http.get("/ready").status_code == 200:
                pass
            assert server.http.post("/runs").status_code == 503
            opening.write("paid")
        seen += stream
        assert (server.ended(), "Traceback" in server.log) == (0, False)
    assert [event["kind"] for _, event in seen[-2:]] == ["step_finished", "run_suspended"]
    with serve(tmp_path) as server:
        assert list(streamed(server, "s", last=seen[-1][0]))[-1][1]["output"] == ["paid"]
    assert len(stored(tmp_path, "s", "step_started")) == 1


@pytest.mark.slow
def test_a_run_that_keeps_killing_the_process_is_given_up_and_the_others_finish(tmp_path):
    with serve(tmp_path) as server:
        start(server, "innocent", ["wait for file", "go"])
        start(server, "poison", ["receive", None], ["die", None], wait=True)
        with tellask.System(tmp_path / "runs.db") as system:
            wait_for_event(system, "innocent", "agent_started")
        with socket.create_connection(("127.0.0.1", server.port)) as client:
            client.sendall(
                b'POST /sessions/poison/send HTTP/1.0\r\nHost: localhost\r\nContent-Length: 10\r\n\r\n{"data":1}'
            )
            assert server.ended() == 9
    (tmp_path / "go").touch()
    for _ in range(2):
        command = [PROGRAM, "serve", WORK, "--store", "runs.db", "--no-a2a", "--port", "0"]
        assert subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=WAIT).returncode == 9
    with serve(tmp_path) as server:
        assert list(streamed(server, "innocent"))[-1][1]["status"] == "completed"
        last = list(streamed(server, "poison", until="stopped"))[-1][1]
    assert (last["status"], "3 times in a row" in last["error"]["message"]) == ("paused", True)
    assert "'poison' is paused" in server.log


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--host", "0.0.0.0"], "set $TELLASK_TOKEN or --token"),
        ([WORK], "two topologies have the name 'work'"),
        (["--token", "two words"], "no space"),
        (["--store", "."], "it is a folder"),
    ],
)
def test_a_server_that_would_be_unsafe_or_useless_does_not_start(tmp_path, options, message):
    done = subprocess.run(
        [PROGRAM, "serve", WORK, "--port", "0", *options], cwd=tmp_path, capture_output=True, text=True, timeout=WAIT
    )
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (2, True, False)


def test_a_port_that_is_taken_is_named(server, tmp_path):
    with pytest.raises(AssertionError, match=f"cannot listen on 127.0.0.1 port {server.port}"):
        serve(tmp_path, port=server.port)


@pytest.mark.slow
def test_the_model_its_address_and_the_deps_reach_served_runs(tmp_path):
    (tmp_path / "greeting.py").write_text("def deps(): return 'Hello'\ndef greet(ctx, name): return [ctx.deps, name]")
    (tmp_path / "t.yaml").write_text(
        "agents: {main: {kind: sequence, steps: [name, greet]}, name: {kind: llm},"
        " greet: {kind: function, run: 'greeting:greet'}}"
    )
    with Provider("Ada") as provider:
        options = ("--no-a2a", "--deps", "greeting:deps", "--model", "openai/tiny", "--base-url", provider.url)
        with Server("t.yaml", *options, cwd=tmp_path) as server:
            start(server, "s", "Who?")
            assert stopped(server, "s")["output"] == ["Hello", "Ada"]
