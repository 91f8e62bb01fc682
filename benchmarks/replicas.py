"""What a shared store costs: throughput, the relay's latency, and how soon a lost replica's run is taken over.

    .venv/bin/python benchmarks/replicas.py [--repeats 3] [--folder /var/tmp]

It starts a PostgreSQL server of its own on loopback, with fsync on, and measures SQLite in the same folder. That
folder should be on a real disk. Each figure is the median of the repeats, with the least and the most.
"""

import argparse
import asyncio
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import tellask

TESTS = Path(__file__).resolve().parent.parent / "tests"
sys.path.insert(0, str(TESTS))

from support.postgres import Postgres  # noqa: E402
from support.servers import Server  # noqa: E402

FILE = TESTS / "runtime" / "stores" / "replicas" / "replicated.yaml"
PADDING = "x" * 200
MESSAGES = 30


def appends(width: int, steps: int, sessions: int, where: str) -> float:
    """Acknowledged events a second. With one session, this is the workload of `tellask bench`."""

    async def worker(ctx: Any, agent: int) -> None:
        for step in range(steps):
            await ctx.emit({"agent": agent, "step": step, "padding": PADDING})

    fan_out = tellask.Map(agent="worker", max_concurrency=width, collect=False)
    topology = tellask.Topology(name="bench", agents={"main": fan_out, "worker": tellask.Function(run=worker)})

    async def main() -> float:
        async with tellask.System(where) as system:
            await system.publish("warm", None)
            began = time.perf_counter()
            for run in [system.start(topology, list(range(width))) for _ in range(sessions)]:
                assert (await run.result()).status == "completed"
            return width * steps * sessions / (time.perf_counter() - began)

    return asyncio.run(main())


def relay(where: str) -> float:
    """The median milliseconds from `send` to its `Ack`, when the run is live in another process."""
    waits = []
    with Server(FILE, "--store", where, cwd=FILE.parent) as owner, tellask.System(where) as system:
        owner.http.post("/runs", json={"session": "s", "input": {"messages": MESSAGES}}).raise_for_status()
        run = system.attach(tellask.load(FILE), "s")
        for n in range(MESSAGES):
            time.sleep(random.uniform(0, 0.1))  # Or each would come at the same point of the owner's polling.
            began = time.perf_counter()
            run.send(n).get(60)
            waits.append(time.perf_counter() - began)
    return statistics.median(waits) * 1000


def takeover(number: int, where: str) -> float:
    """The seconds from a signal to a replica until another has resumed its run."""
    with ThreadPoolExecutor(2) as pool:
        starting = [pool.submit(Server, FILE, "--store", where, cwd=FILE.parent) for _ in range(2)]
    with starting[0].result() as owner, starting[1].result(), tellask.System(where) as system:
        at_work = {"steps": 1, "hold_at": 0}  # A run that only waited would sleep, and need no takeover.
        owner.http.post("/runs", json={"session": "s", "input": at_work}).raise_for_status()
        time.sleep(random.uniform(0, 2))  # Likewise for the survivor's sweep.
        began = time.time()
        owner.process.send_signal(number)
        with system.subscribe("s") as log:
            return next(event.time for event in log if event.kind == "run_resumed") - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", default="/var/tmp", help="where the databases go")
    options = parser.parse_args()
    frozen = "takeover after SIGSTOP, s"
    measures: dict[str, Callable[[str], float]] = {
        "1,000 agents x 10, events/s": partial(appends, 1000, 10, 1),
        "1,000 sessions x 10, events/s": partial(appends, 1, 10, 1000),
        "a lone agent, appends/s": partial(appends, 1, 1000, 1),
        "relayed send, ms": relay,
        "takeover after SIGKILL, s": partial(takeover, signal.SIGKILL),
        frozen: partial(takeover, signal.SIGSTOP),
    }
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")
    with Postgres(fsync=True, parent=options.folder) as server, tempfile.TemporaryDirectory(dir=options.folder) as tmp:
        files = (f"{tmp}/{n}.db" for n in count())
        for name, measure in measures.items():
            for store, new in {"PostgreSQL": server.url, "SQLite": files.__next__}.items():
                if (name, store) != (frozen, "SQLite"):  # There a frozen process keeps its locks.
                    found = [measure(new()) for _ in range(options.repeats)]
                    spread = f"({min(found):,.1f} to {max(found):,.1f})"
                    print(f"{name:32}{store:12}{statistics.median(found):10,.1f}  {spread}", flush=True)


if __name__ == "__main__":
    main()
