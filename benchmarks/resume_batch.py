"""Kills a map over the batch example's classifier halfway with SIGKILL, and measures what it costs to resume it.

    .venv/bin/python benchmarks/resume_batch.py [--rows 50000]

The later cases change one thing each. A longer instruction lengthens only the log, so memory should stay as it was.
"""

import argparse
import asyncio
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

import tellask
from tellask.runtime.bench import peak_memory_mb

TOPOLOGY = Path(__file__).resolve().parent.parent / "examples/batch/topology.yaml"
SESSION = "batch"
PAGE = 1000
ANSWER = tellask.Reply((tellask.Text('{"topic": "shipping", "urgent": false}'),), usage=tellask.Usage(90, 10))


class Case(NamedTuple):
    rows: int
    max_concurrency: int
    padding: int
    """Characters added to the instruction."""


class CountingModel:
    """Keeps only the index of each row that it was asked about, so that the memory measured is the runtime's."""

    def __init__(self, on_call: Callable[[int], None]) -> None:
        self.asked: list[int] = []
        self._on_call = on_call

    async def respond(self, request: tellask.Request, report: object) -> tellask.Reply:
        self.asked.append(row_of(request.branch))
        self._on_call(len(self.asked))
        return ANSWER


def own_peak_memory_mb() -> float | None:
    """On Linux, the figure of `getrusage` starts from that of the parent, which has read earlier cases' logs."""
    status = Path("/proc/self/status")
    if not status.exists():
        return peak_memory_mb()
    return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1024


def row_of(branch: str) -> int:
    return int(branch.rpartition("[")[2].rstrip("]"))


def summarise(ctx: tellask.Context, results: list[dict[str, Any]]) -> dict[str, Any]:
    return {"labels": [{"id": each["input"]["id"], **each["output"]} for each in results]}


def topology_for(case: Case) -> tellask.Topology:
    batch = tellask.load(TOPOLOGY)
    classify = batch.agents["classify"]
    assert isinstance(classify, tellask.LLM)
    agents = {
        "main": tellask.Sequence(steps=["each", "summary"]),
        "each": tellask.Map(agent="classify", join="settled", max_concurrency=case.max_concurrency),
        "classify": replace(classify, instruction=f"{classify.instruction}{'.' * case.padding}", save_as=None),
        "summary": tellask.Function(run=summarise),
    }
    model = replace(batch.models["default"], rpm=None, max_concurrency=case.max_concurrency)
    return batch.replace(agents=agents, models={"default": model}, limits=tellask.Limits())


async def child(role: str, case: Case) -> None:
    """Tells its parent, a line each, of the moment that matters and of how the run ended."""
    moment = case.rows // 2 if role == "start" else 1
    model = CountingModel(lambda calls: print(flush=True) if calls == moment else None)
    topology = topology_for(case)
    async with tellask.System("store.db", {"default": model}) as system:
        if role == "start":
            text = "Order {} was due on Monday, and it has still not arrived."
            run = system.start(
                topology, [{"id": str(n), "text": text.format(n)} for n in range(case.rows)], session=SESSION
            )
        else:
            run = system.resume(topology, SESSION)
        result = await run.result()
    memory = own_peak_memory_mb()
    if result.status != "completed":
        sys.exit(f"the run is {result.status}: {result.error}")
    print(json.dumps({"memory": memory, "asked": model.asked, "ids": [row["id"] for row in result.output["labels"]]}))


def spawn(role: str, case: Case, folder: Path) -> "subprocess.Popen[bytes]":
    """Returns once the child has reached its moment."""
    command = [sys.executable, str(Path(__file__).resolve()), "--child", role, *map(str, case)]
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE)
    assert process.stdout
    if not process.stdout.readline():
        sys.exit(f"the child that was to {role} the run ended early")
    return process


def answered_before_resuming(store: Path) -> set[int]:
    rows, seq = set(), 0
    with tellask.System(store) as system:
        while page := system.events(SESSION, seq, PAGE).get():
            for event in page:
                if event.kind == "run_resumed":
                    return rows
                if event.kind == "model_replied":
                    rows.add(row_of(event.branch))
            seq = page[-1].seq
    sys.exit("the run ended before it could be killed; use more rows")


def measure(case: Case, folder: Path) -> dict[str, Any]:
    with spawn("start", case, folder) as first:
        first.send_signal(signal.SIGKILL)

    began = time.perf_counter()
    with spawn("resume", case, folder) as second:
        new_work = time.perf_counter() - began
        assert second.stdout
        told = json.loads(second.stdout.read())
    total = time.perf_counter() - began

    # The log is read only now, so that the resumed process meets the store just as the kill left it.
    answered = answered_before_resuming(folder / "store.db")
    if sorted(told["asked"]) != sorted(set(range(case.rows)) - answered):
        sys.exit("the resumed run did not ask about exactly the rows that had no answer")
    if told["ids"] != [str(n) for n in range(case.rows)]:
        sys.exit("the result does not hold every row once, in order")
    return {
        "rows": f"{case.rows:,}",
        "max_concurrency": f"{case.max_concurrency:,}",
        "padding": f"{case.padding:,}",
        "done at kill": f"{len(answered):,}",
        "first new call": f"{new_work:.2f} s",
        "to the end": f"{total:.1f} s",
        "store": f"{sum(map(os.path.getsize, folder.glob('store.db*'))) / 2**20:.0f} MB",
        "peak memory": f"{told['memory']:.0f} MB",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        role, *numbers = options.child
        asyncio.run(child(role, Case(*map(int, numbers))))
        return
    usual = Case(options.rows, max_concurrency=16, padding=0)
    cases = [usual, usual._replace(padding=8000), usual._replace(max_concurrency=2000), Case(usual.rows // 5, 16, 0)]
    for case in cases:
        # The system's temporary folder is often in memory, where a sync costs nothing.
        with tempfile.TemporaryDirectory(prefix=".tellask-bench-", dir=".") as folder:
            figures = measure(case, Path(folder).resolve())
        if case is usual:
            print("  ".join(title.rjust(8) for title in figures))
        print("  ".join(figure.rjust(max(8, len(title))) for title, figure in figures.items()), flush=True)
    print("In each case no answered row was asked again, and the result holds every row.")


if __name__ == "__main__":
    main()
