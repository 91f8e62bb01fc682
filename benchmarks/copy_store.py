"""`tellask copy` from SQLite to PostgreSQL and back, at two sizes of two stores: many sessions, and one long log.

    .venv/bin/python benchmarks/copy_store.py [--sessions 10000] [--events 1000000]

It starts its own PostgreSQL on loopback. The time is the CPU time of the command, without the server's.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import tellask

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.postgres import Postgres

GROUP = 500


def batch(session: str, lease: tellask.Lease, first: int, count: int) -> tellask.Batch:
    """Events of about 200 bytes, with a mark for every ten and one timer."""
    seqs = range(first, first + count)
    timer = tellask.MailboxRow(address=session, topology="t", kind="message", data=bytes(200), due=2e9)
    return tellask.Batch(
        session=session,
        epoch=lease.epoch,
        first_seq=first,
        events=tuple(b'{"seq":%d,"data":"%b"}' % (seq, os.urandom(90).hex().encode()) for seq in seqs),
        time=time.time(),
        marks=tuple((f"run:{seq}", b"%d" % seq) for seq in seqs[::10]),
        mailbox=tellask.MailboxEdit(put=(timer,)),
    )


def sessions(path: str, size: int) -> None:
    with closing(tellask.open_store(path)) as store:
        for first in range(0, size, GROUP):
            names = [os.urandom(8).hex() for _ in range(min(GROUP, size - first))]
            store.commit([batch(*pair, 1, 10) for pair in zip(names, store.acquire(names), strict=True)])
            store.release(*names)


def events(path: str, size: int) -> None:
    with closing(tellask.open_store(path)) as store:
        (lease,) = store.acquire(["long"])
        for first in range(0, size, GROUP):
            store.commit([batch("long", lease, first + 1, min(GROUP, size - first))])


def copy(source: str, target: str) -> str:
    command = [sys.executable, "-m", "tellask", "copy", "--from", source, "--to", target]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        said = process.stderr.read()
        _, status, used = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(said)
    return f"{used.ru_utime + used.ru_stime:.1f} s, {used.ru_maxrss / 1024:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sessions", type=int, default=10_000)
    parser.add_argument("--events", type=int, default=1_000_000)
    options = parser.parse_args()
    Path(".bench").mkdir(exist_ok=True)
    with Postgres(fsync=True) as postgres:
        for fill, most in (sessions, options.sessions), (events, options.events):
            for size in most // 10, most:
                with tempfile.TemporaryDirectory(dir=".bench") as folder:
                    source, url = f"{folder}/source.db", postgres.url()
                    # In a process of its own, since a child's peak memory starts at its parent's.
                    filling = multiprocessing.Process(target=fill, args=(source, size))
                    filling.start()
                    filling.join()
                    there, back = copy(source, url), copy(url, f"{folder}/back.db")
                    print(f"{size:,} {fill.__name__}: to PostgreSQL {there}; back {back}", flush=True)


if __name__ == "__main__":
    main()
