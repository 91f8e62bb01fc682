"""Measures what it costs to reuse a large session, and to compare two, each in a process of its own.

    .venv/bin/python benchmarks/reuse.py [--rows 20000 200000]

The run that reuses has only the source's last 1,000 rows, so its time and memory are those of reading the source.
"""

import argparse
import contextlib
import io
import subprocess
import sys
import tempfile
import time

from resume_batch import own_peak_memory_mb

import tellask
from tellask.cli import main as command

SAMPLE = 1000
AGENTS = {"main": tellask.Map(agent="ask", collect=False, max_concurrency=64), "ask": tellask.LLM(instruction="Label.")}


class Model:
    reuse_key = "benchmark"

    async def respond(self, request: tellask.Request, report: object) -> tellask.Reply:
        return tellask.Reply((tellask.Text(f"About {request.messages[0].text}: " + "word " * 40),))


def work(step: str, store: str, rows: int) -> None:
    if step == "diff":
        with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
            command(["diff", "source", "source", "--store", store])
        return
    first, reuse = (0, None) if step == "source" else (rows - SAMPLE, "source")
    with tellask.System(store, {"default": Model()}) as system:
        topology, items = tellask.Topology(root="main", agents=AGENTS), [f"row {n}" for n in range(first, rows)]
        result = system.start(topology, items, session=step, reuse=reuse).result().get()
    assert (result.status, result.reused) == ("completed", SAMPLE if reuse else 0), result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--step", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        began, (rows,) = time.process_time(), options.rows
        work(*options.step, rows)
        seconds = time.process_time() - began
        print(f"{rows:>9,} rows  {options.step[0]:<6}  {seconds:6.1f} s of CPU  {own_peak_memory_mb():5.0f} MB")
        return
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            for step in ("source", "reuse", "diff"):
                subprocess.run(
                    [sys.executable, __file__, "--rows", str(rows), "--step", step, f"{folder}/s.db"], check=True
                )


if __name__ == "__main__":
    main()
