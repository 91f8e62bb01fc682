"""Another process to share a store with, and the few steps that both sides take."""

import ast
import os
import resource
import subprocess
import sys
from contextlib import contextmanager

from tellask.actors.errors import TellaskError
from tellask.actors.ports.store import Batch, Lease
from tellask.runtime.stores.sqlite.store import SqliteStore

NOBODY = 65534


class Client:
    """A store whose steps take and give plain values, so that they can cross a pipe."""

    def __init__(self, path, create=True):
        self.store = SqliteStore(path, create=create)
        self.leases = {}

    def acquire(self, session):
        (answer,) = self.store.acquire([session])
        if not isinstance(answer, Lease):
            raise answer
        self.leases[session] = answer
        return answer.last_seq

    def append(self, session, *events, **fields):
        lease = self.leases[session]
        batch = Batch(session=session, epoch=lease.epoch, first_seq=lease.last_seq + 1, events=events, time=1, **fields)
        (refusal,) = self.store.commit([batch])
        if refusal:
            raise refusal
        self.leases[session] = Lease(lease.epoch, lease.last_seq + len(events))
        return self.leases[session].last_seq

    def start(self, session):
        self.acquire(session)
        return self.append(session, b"1", status="running")

    def log(self, session):
        return self.store.read(session, 0, sys.maxsize)

    def status(self, session):
        return self.store.info(session).status

    def close(self):
        self.store.close()


class Peer:
    """`peer.step(...)` runs a step of `_Remote` in the process, and gives its result or its error as text."""

    def __init__(self, process):
        self.process = process

    def __getattr__(self, step):
        def call(*args):
            print(repr((step, args)), file=self.process.stdin, flush=True)
            return ast.literal_eval(self.process.stdout.readline())

        return call


@contextmanager
def running_peer():
    command = [sys.executable, __file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Peer(process)
        finally:
            process.kill()


class _Remote(Client):
    def __init__(self):
        pass

    def open(self, path):
        super().__init__(path)

    def release(self, session):
        self.store.release(session)

    def drop_privileges(self):
        if os.geteuid() == 0:
            os.setgroups([])
            os.setgid(NOBODY)
            os.setuid(NOBODY)

    def limit_files(self, size):
        _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (hard if size is None else size, hard))

    def create_at_once(self, path, count):
        """Exit statuses of processes that all wait at one pipe, then open the store and write a session each."""
        gate, opener = os.pipe()

        def create(name):
            os.close(opener)
            os.read(gate, 1)
            client = Client(path)
            client.start(name)
            client.close()

        children = [_fork(create, str(n)) for n in range(count)]
        os.close(opener)
        os.close(gate)
        return [os.waitpid(child, 0)[1] for child in children]

    def leave_a_child(self):
        """A child that lives as long as the test keeps this process's standard input open."""
        _fork(lambda: _wait_for_hangup(0))

    def outlive_in_a_child(self, path):
        """A child opens the store and appends; this process closes its own; the child appends again and dies."""
        (ready, say_ready), (closed, say_closed) = os.pipe(), os.pipe()

        def write():
            client = Client(path)
            client.start("child")
            os.write(say_ready, b".")
            os.read(closed, 1)
            client.append("child", b"2")

        child = _fork(write)
        os.close(say_ready)
        os.read(ready, 1)
        self.close()
        os.write(say_closed, b".")
        return os.waitpid(child, 0)[1]

    def acquire_in_a_child(self, session, release_first):
        """Whether a child gets the lock through the store that it inherits."""
        gate, opener = os.pipe()

        def acquire():
            os.read(gate, 1)
            self.acquire(session)
            self.close()

        child = _fork(acquire)
        if release_first:
            self.release(session)
        os.write(opener, b".")
        return os.waitpid(child, 0)[1] == 0


def _wait_for_hangup(descriptor):
    while os.read(descriptor, 1):
        pass


def _fork(work, *args):
    if child := os.fork():
        return child
    status = 1
    try:
        work(*args)
        status = 0
    except Exception as error:
        print(repr(error), file=sys.stderr, flush=True)
    finally:
        os._exit(status)


def _serve():
    remote = _Remote()
    for line in sys.stdin:
        step, args = ast.literal_eval(line)
        try:
            answer = getattr(remote, step)(*args)
        except TellaskError as error:
            answer = f"{type(error).__name__}: {error}"
        print(repr(answer), flush=True)


if __name__ == "__main__":
    _serve()
