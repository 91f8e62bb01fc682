"""Runs `tellask run --each` on a file of rows, at two sizes, behind a slow row, and with a kill halfway.

    .venv/bin/python benchmarks/streaming_batch.py [--rows 2000000]

Each row is a line of CSV, and its agent is a function that does no work, so all that is measured is the runtime's.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

TOPOLOGY = "agents: {main: {kind: function, run: 'steps:label'}}"
STEPS = """
import asyncio, os, time

began, passed = [], asyncio.Event()
SLOW_UNTIL = os.environ.get("SLOW_UNTIL")

async def label(ctx, row):
    if not began:
        began.append(True)
        with open("began", "w") as file:
            print(time.time(), file=file)
    if row["id"] == SLOW_UNTIL:
        passed.set()
    if SLOW_UNTIL and row["id"] == "0":
        await passed.wait()
    return {"id": int(row["id"]), "words": len(row["text"].split())}
"""
RUN = ["run", "t.yaml", "--each", "rows.csv"]


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def start(folder: Path, *arguments: str, **variables: str) -> "subprocess.Popen[bytes]":
    command = [
        sys.executable,
        "-m",
        "tellask",
        *arguments,
        "--session",
        "s",
        "--store",
        "s.db",
        "--output",
        "out.jsonl",
    ]
    return subprocess.Popen(command, cwd=folder, env=os.environ | variables, stderr=subprocess.DEVNULL)


def wait(process: "subprocess.Popen[bytes]") -> Usage:
    began = time.monotonic()
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    if status:
        sys.exit(f"the batch ended with the status {status}")
    return Usage(time.monotonic() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def prepare(folder: Path, rows: int) -> None:
    (folder / "t.yaml").write_text(TOPOLOGY)
    (folder / "steps.py").write_text(STEPS)
    with (folder / "rows.csv").open("w") as file:
        file.write("id,text\n")
        file.writelines(
            f'{n},"My parcel {n} has not come, and it was due last week. Where is it?"\n' for n in range(rows)
        )


def check(folder: Path, rows: int) -> None:
    with (folder / "out.jsonl").open() as file:
        if not all(json.loads(line)["output"]["id"] == n for n, line in zip(range(rows), file, strict=True)):
            sys.exit("the output does not have each row once, in order")


def last_id(path: Path) -> int:
    if not path.exists() or path.stat().st_size < 1000:
        return -1
    with path.open("rb") as file:
        file.seek(-1000, os.SEEK_END)
        return int(json.loads(file.read().split(b"\n")[-2])["output"]["id"])


def whole(folder: Path, rows: int, **variables: str) -> str:
    usage = wait(start(folder, *RUN, **variables))
    stored = (folder / "s.db").stat().st_size / rows
    each = f"{usage.seconds / rows * 1e6:.0f} µs a row, {usage.cpu_seconds / rows * 1e6:.0f} µs of CPU"
    return f"{usage.megabytes:.0f} MB, {each}, {stored:.0f} bytes stored a row"


def behind_a_slow_row(folder: Path, rows: int) -> str:
    return whole(folder, rows, SLOW_UNTIL=str(min(rows // 2, 900_000)))


def killed_halfway(folder: Path, rows: int) -> str:
    first = start(folder, *RUN)
    while last_id(folder / "out.jsonl") < rows // 2 and first.poll() is None:
        time.sleep(0.05)
    first.kill()
    first.wait()
    resumed = time.time()
    usage = wait(start(folder, "resume", "t.yaml"))
    return f"at new work after {float((folder / 'began').read_text()) - resumed:.1f} s, {usage.megabytes:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    most = parser.parse_args().rows
    for case, rows in (whole, most // 10), (whole, most), (killed_halfway, most), (behind_a_slow_row, most // 10):
        with tempfile.TemporaryDirectory() as name:
            prepare(folder := Path(name), rows)
            result = case(folder, rows)
            check(folder, rows)
        print(f"{rows:,} rows, {case.__name__.replace('_', ' ')}: {result}", flush=True)


if __name__ == "__main__":
    main()
