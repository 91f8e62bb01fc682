"""The other processes of the tests that share mailboxes. Each says `ready`, waits for a line, and prints its result."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, contextmanager

from store_support import Writer, putting, row

from tellask import open_store
from tellask.actors.ports.mailbox import Edit


@contextmanager
def started(where, *calls):
    """Processes that have all opened the store before any of them goes on."""
    with ExitStack() as stack:
        processes = []
        for call in calls:
            command = [sys.executable, __file__, where, json.dumps(call)]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * len(calls)
        for process in processes:
            print(file=process.stdin, flush=True)
        yield processes


def at_once(where, *calls):
    with started(where, *calls) as processes:
        return [json.loads(process.stdout.read()) for process in processes]


def race_for_receipts(store, count):
    answers = [store.edit([putting(row(str(n % 3)), receipt=(str(n), 9))])[0] for n in range(count)]
    return [(answer.outcome, answer.position) for answer in answers]


def exchange(store, own, others, count):
    """Send `count` messages to each of the others, and take all of theirs, only ever when `due` says so."""
    writer, received, sent = Writer(store, own), [], 0
    while sent < count or len(received) < count * len(others):
        is_due = own in [address for _, address in store.due("t", 0, None, 9).mailboxes]
        found = store.peek([(own, 2)], 0)[0] if is_due else []
        assert bool(found) == is_due
        outgoing = tuple(row(other, f"{own} {sent}".encode()) for other in others if sent < count)
        if found or outgoing:
            take = tuple((own, each.position) for each in found)
            writer.append(mailbox=Edit(take=take, put=outgoing, block=(own, "t", True)))
            writer.append(mailbox=Edit(block=(own, "t", False)))
            sent += bool(outgoing)
            received += [each.data.decode() for each in found]
    return received


def write(store, session):
    Writer(store, session).append(mailbox=Edit(put=(row(),)))


def die_while_migrating(store, statements):
    """Get killed just before one of the statements that SQLite runs for a migration."""
    left = iter(range(statements))

    def trace(text):
        if not text.startswith("--") and next(left, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)

    connection: sqlite3.Connection = store._database._connection
    connection.execute("PRAGMA cache_size = 1")  # So that changed pages reach the file before the commit.
    connection.set_trace_callback(trace)
    store.require_mailboxes()


if __name__ == "__main__":
    name, *arguments = json.loads(sys.argv[2])
    opened = open_store(sys.argv[1])
    print("ready", flush=True)
    input()
    print(json.dumps(globals()[name](opened, *arguments)))
    opened.close()
