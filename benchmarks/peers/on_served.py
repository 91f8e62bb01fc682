"""tellask through `tellask serve`, with its defaults, in processes beside the client's.

An ask crosses one socket, where Restate's crosses two, since the handler runs in the server. The server is uvicorn as
the extra `server` installs it, which parses HTTP in Python. The store does what it does when embedded.

Where workers are compared, they and the client are held to two cores. Each entity or session has one caller, who keeps
one connection, so its requests all reach the same worker.
"""

import asyncio
import os
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path

from asking import WARM_UP_KEYS, ask_all
from meters import servers_cpu
from servers import START_SECONDS, Client, running
from trial import Record, Trial
from work import WORKERS

COUNTER = Path(__file__).with_name("counter_tellask.yaml")
CORES = 2
IDLE_SECONDS = 0.3
IDLE_CPU_SECONDS = 0.025


async def asks(trial: Trial) -> Record:
    async def ask(key: str) -> int:
        return (await http.call(f"/entities/counter/{key}/ask", {"message": 1}))["output"]

    async def read(key: str) -> int:
        return (await http.call(f"/entities/counter/{key}"))["state"]["count"]

    async with _served(trial) as http:
        return await ask_all(trial, ask, read)


async def runs(trial: Trial) -> Record:
    async def run(session: str) -> int:
        return (await http.call("/runs?wait=true", {"session": session, "input": 1}))["output"]

    async def read(session: str) -> int:
        return (await http.call(f"/sessions/{session}"))["state"]["count"]

    async with _served(trial) as http:
        return await ask_all(trial, run, read)


@asynccontextmanager
async def _served(trial: Trial) -> AsyncIterator[Client]:
    command = [Path(sys.executable).with_name("tellask"), "serve", COUNTER, "--store", trial.path, "--port", "0"]
    if trial.system in WORKERS:
        command += ["--workers", str(WORKERS[trial.system])]
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    with running(*command, stderr=subprocess.PIPE, text=True) as server:
        port = await asyncio.to_thread(_port_of, server)
        threading.Thread(target=shutil.copyfileobj, args=(server.stderr, sys.stderr), daemon=True).start()
        with closing(Client(port)) as http:
            await http.call_when_up("/ready")
            await _until_idle()
            await http.connect(WARM_UP_KEYS, "/health")
            yield http


def _port_of(server: subprocess.Popen) -> int:
    for line in server.stderr:
        sys.stderr.write(line)
        if found := re.search(r"http://127\.0\.0\.1:(\d+)", line):
            return int(found[1])
    raise SystemExit("the server did not start")


async def _until_idle() -> None:
    """One worker can answer while another is still starting, and would then get every connection."""
    async with asyncio.timeout(START_SECONDS):
        while True:
            used = sum(servers_cpu().values())
            await asyncio.sleep(IDLE_SECONDS)
            if sum(servers_cpu().values()) - used < IDLE_CPU_SECONDS:
                return
