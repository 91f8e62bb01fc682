import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest
from cli_support import EXAMPLES, STORE
from support import WAIT
from support.provider import Answer, Call, Gate, Held, Provider
from support.servers import PROGRAM

import tellask
from tellask.testing import check_log

WORKERS, THREADS = 2, 4


@contextmanager
def gunicorn(folder, provider, *options):
    """Gives its address and its workers' process ids."""
    command = [PROGRAM.with_name("gunicorn"), "app:app", "--pythonpath", EXAMPLES / "flask_service", *options]
    command += [f"--workers={WORKERS}", f"--threads={THREADS}", f"--keep-alive={WAIT}"]
    command += ["--bind=127.0.0.1:0", "--no-control-socket"]
    env = os.environ | {"OPENAI_BASE_URL": provider.url, "OPENAI_API_KEY": "unused"}
    with subprocess.Popen(command, cwd=folder, env=env, stderr=subprocess.PIPE, text=True, process_group=0) as master:
        try:
            log = ""
            while len(workers := re.findall(r"Booting worker with pid: (\d+)", log)) < WORKERS:
                line = master.stderr.readline()
                assert line, f"gunicorn did not start:\n{log}"
                log += line
            yield re.search(r"http://[\d.:]+", log)[0], [int(pid) for pid in workers]
            master.terminate()
            log += master.communicate(timeout=WAIT)[1]
            assert (master.returncode, re.findall("Traceback|ERROR|CRITICAL", log)) == (0, []), log
        finally:
            with suppress(ProcessLookupError):
                os.killpg(master.pid, signal.SIGKILL)


def connect(stack, url, worker, workers):
    """A client for each of a worker's threads. A connection stays with the worker that accepted it."""
    others = [pid for pid in workers if pid != worker]
    limits = httpx.Limits(keepalive_expiry=None)
    for pid in others:
        os.kill(pid, signal.SIGSTOP)
    clients = []
    for _ in range(THREADS):
        client = httpx.Client(base_url=url, timeout=WAIT, limits=limits, trust_env=False, verify=False)
        clients.append(stack.enter_context(client))
        assert client.get("/").headers["X-Worker"] == str(worker)
    for pid in others:
        os.kill(pid, signal.SIGCONT)
    return clients


@pytest.mark.parametrize("options", [(), ("--preload",)], ids=["plain", "preload"])
@pytest.mark.slow
def test_runs_that_wait_in_one_worker_are_approved_through_another(tmp_path, options):
    all_asked = Gate()

    def editor(request):
        if request.results:
            return request.results[-1]
        if provider.active == WORKERS * THREADS:
            all_asked.open()
        return Held(Answer(calls=[Call("publish", {"notice": request.prompt})]), all_asked)

    def start(client, notice):
        return client.post("/notices", json={"request": notice}).raise_for_status()

    def approve(client, started):
        run = started.json()
        assert client.get(f"/notices/{run['session']}").json() == run
        (wait,) = run["waiting"]
        assert client.post(f"/notices/{run['session']}/approve", json={"id": "wrong"}).status_code == 409
        return client.post(f"/notices/{run['session']}/approve", json={"id": wait["id"]}).raise_for_status()

    with (
        Provider(editor) as provider,
        gunicorn(tmp_path, provider, *options) as (url, workers),
        ExitStack() as stack,
        ThreadPoolExecutor(WORKERS * THREADS) as pool,
    ):
        clients = [client for worker in workers for client in connect(stack, url, worker, workers)]
        notices = [f"Notice {number}." for number in range(len(clients))]
        started = list(pool.map(start, clients, notices))
        approved = list(pool.map(approve, clients[THREADS:] + clients[:THREADS], started))
        assert clients[0].get("/notices/unknown").status_code == 404
        assert clients[0].post("/notices/unknown/approve", json={"id": "any"}).status_code == 404

    assert provider.peak == WORKERS * THREADS
    assert {int(response.headers["X-Worker"]) for response in started} == set(workers)
    with tellask.System(tmp_path / STORE) as system:
        for notice, first, second in zip(notices, started, approved, strict=True):
            assert first.headers["X-Worker"] != second.headers["X-Worker"]
            assert (first.json()["status"], second.json()["output"]) == ("waiting", f"Published: {notice}")
            log = system.events(first.json()["session"]).get(WAIT)
            assert [event.data for event in log if event.kind == "emitted"] == [{"published": notice}]
            assert check_log(log) == []
