"""Many clients follow their runs on `tellask serve`, which is killed midway with SIGKILL and started again.

    .venv/bin/python benchmarks/streams.py [--clients 500] [-- OPTIONS FOR THE SERVER]

It exits with 1 unless each key made one run, each run completed, each log obeys the rules, and each client saw just
what its log holds, in order. Clients come back as soon as the new server listens, so no time of theirs is measured.
It reads the server's memory from /proc, and so needs Linux.
"""

import argparse
import asyncio
import json
import re
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

import tellask
from tellask.testing import check_log

TOPOLOGY = 'name: work\nagents:\n  work: {kind: function, run: "steps:work"}\n'
STEPS = """
import asyncio

async def work(ctx, input):
    for step in range(input["steps"]):
        await ctx.step(asyncio.sleep, input["seconds"])
        await ctx.emit(step)
    return input["key"]
"""
EVENTS_PER_STEP = 3
RETRY_SECONDS = 0.1
DEADLINE_SECONDS = 300


class Server:
    def __init__(self, folder: Path, options: Sequence[str]) -> None:
        self.url = ""
        self.listening = asyncio.Event()
        self.peaks_mb: list[float] = []
        self._folder, self._options = folder, options

    async def start(self) -> None:
        command = ["serve", "topology.yaml", "--store", "store.db", "--port", "0", *self._options]
        self._process = await asyncio.create_subprocess_exec(
            Path(sys.executable).with_name("tellask"), *command, cwd=self._folder, stderr=asyncio.subprocess.PIPE
        )
        assert self._process.stderr
        line = (await self._process.stderr.readline()).decode()
        self._relay = asyncio.create_task(self._relay_errors(self._process.stderr))
        if not (found := re.search(r"http://\S+", line)):
            raise RuntimeError(f"the server did not start: {line}")
        self.url = found[0]
        self.listening.set()

    async def kill(self) -> None:
        self.listening.clear()
        if self._process.returncode is None:
            status = Path(f"/proc/{self._process.pid}/status").read_text()
            self._process.kill()
            self.peaks_mb.append(int(status.partition("VmHWM:")[2].split()[0]) / 1024)
        await self._process.wait()
        await self._relay

    @staticmethod
    async def _relay_errors(stream: asyncio.StreamReader) -> None:
        async for line in stream:
            sys.stderr.write(f"server: {line.decode()}")


@dataclass
class Client:
    key: str
    answers: list[tuple[str, str]] = field(default_factory=list)
    """The session and the run that each accepted request with the key gave."""
    seen: list[tuple[int, str, float]] = field(default_factory=list)
    """Each event's id, kind and time."""
    resumed_at: float | None = None
    """When the first event came that the new server added to a run of the old one."""


class Load:
    def __init__(self, server: Server, http: aiohttp.ClientSession, options: argparse.Namespace) -> None:
        self.clients = [Client(f"key-{number}") for number in range(options.clients)]
        self.latencies: list[float] = []
        self.events = self.retried_starts = self.broken_streams = self.streams = 0
        self.streams_at_kill = self.events_at_kill = 0
        self.restarted_at = self.listening_at = float("inf")
        self._server, self._http, self._options = server, http, options
        self._kill_at = options.kill_at * options.clients * options.steps * EVENTS_PER_STEP
        self._midway = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._crash())
            for client in self.clients:
                group.create_task(self._use(client))
        # A client whose answer was lost would ask again, and must not get a second run.
        await asyncio.gather(*map(self._start, self.clients))

    async def _crash(self) -> None:
        await self._midway.wait()
        self.streams_at_kill, self.events_at_kill = self.streams, self.events
        await self._server.kill()
        self.restarted_at = time.time()
        await self._server.start()
        self.listening_at = time.time()

    async def _use(self, client: Client) -> None:
        await self._start(client)
        while True:
            await self._server.listening.wait()
            with suppress(aiohttp.ClientConnectionError, aiohttp.ClientPayloadError):
                await self._follow(client)
            if client.seen and client.seen[-1][1] == "run_finished":
                return
            self.broken_streams += 1
            await asyncio.sleep(RETRY_SECONDS)

    async def _start(self, client: Client) -> None:
        body = {"input": {"key": client.key, "steps": self._options.steps, "seconds": self._options.step_seconds}}
        headers = {"Idempotency-Key": client.key}
        while True:
            await self._server.listening.wait()
            with suppress(aiohttp.ClientConnectionError, aiohttp.ClientPayloadError):
                async with self._http.post(f"{self._server.url}/runs", json=body, headers=headers) as response:
                    if response.status not in (429, 503):
                        response.raise_for_status()
                        answer = await response.json()
                        client.answers.append((answer["session"], answer["run"]))
                        return
            self.retried_starts += not client.answers
            await asyncio.sleep(RETRY_SECONDS)

    async def _follow(self, client: Client) -> None:
        url = f"{self._server.url}/sessions/{client.answers[0][0]}/stream"
        headers = {"Last-Event-ID": str(client.seen[-1][0])} if client.seen else {}
        async with self._http.get(url, headers=headers) as response:
            response.raise_for_status()
            opened, rest = time.time(), b""
            self.streams += 1
            try:
                async for chunk in response.content.iter_any():
                    # A frame that the kill cut short stays in `rest`, and is dropped as a browser would drop it.
                    *frames, rest = (rest + chunk).split(b"\n\n")
                    for frame in frames:
                        if found := re.fullmatch(rb"id: (\d+)\ndata: (.*)", frame):
                            self._note(client, int(found[1]), json.loads(found[2]), opened)
            finally:
                self.streams -= 1

    def _note(self, client: Client, id: int, event: dict, opened: float) -> None:
        now, logged = time.time(), event["time"]
        client.seen.append((id, event["kind"], logged))
        # An older event waited for its client, which says nothing of the server's delivery.
        if logged >= opened:
            self.latencies.append(now - logged)
        if client.resumed_at is None and client.seen[0][2] < self.restarted_at < logged:
            client.resumed_at = now
        self.events += 1
        if self.events >= self._kill_at:
            self._midway.set()


async def drive(server: Server, options: argparse.Namespace) -> Load:
    connector, patience = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(connector=connector, timeout=patience) as http:
        load = Load(server, http, options)
        try:
            await server.start()
            with suppress(TimeoutError):  # The check then names the runs that are unfinished.
                await asyncio.wait_for(load.run(), DEADLINE_SECONDS)
        finally:
            await server.kill()
    return load


def faults_in(store: Path, clients: Sequence[Client], steps: int) -> list[str]:
    faults = []
    with tellask.System(store) as system:
        if (sessions := len(system.sessions().get())) != len(clients):
            faults.append(f"{len(clients):,} keys made {sessions:,} sessions")
        for client in clients:
            if not client.answers:
                faults.append(f"{client.key}: it was never accepted")
                continue
            session, run = client.answers[0]
            log, result = system.events(session).get(), system.status(session).get()
            runs = [event.run for event in log if event.kind == "run_started"]
            emitted = [event.data for event in log if event.kind == "emitted"]
            rules = {
                "it does not have exactly one run": runs == [run] and client.answers == [(session, run)] * 2,
                f"its run is {result.status}": (result.status, result.output) == ("completed", client.key),
                "its run did not emit each step once": emitted == list(range(steps)),
                "its client saw other than the log": client.seen == [(e.seq, e.kind, e.time) for e in log],
            }
            faults += (f"{client.key}: {fault}" for fault, holds in rules.items() if not holds)
            faults += (f"{client.key}: {violation}" for violation in check_log(log))
    if not any(client.resumed_at for client in clients):
        faults.append("the kill cut off no run, so this shows nothing")
    return faults


def figures(load: Load, server: Server) -> dict[str, str]:
    resumed = sorted(client.resumed_at - load.restarted_at for client in load.clients if client.resumed_at)
    centiles = statistics.quantiles(load.latencies, n=100)
    return {
        "runs accepted": f"{len(load.clients):,} ({load.retried_starts:,} starts were retried)",
        "events seen": f"{load.events:,}",
        "at the kill": f"{load.events_at_kill:,} events seen, {load.streams_at_kill:,} streams open",
        "streams resumed": f"{len(resumed):,} ({load.broken_streams:,} broke)",
        "restart to listening": f"{load.listening_at - load.restarted_at:.2f} s",
        "restart to a new event": f"{resumed[0]:.2f} s for the first stream, {resumed[-1]:.2f} s for the last",
        "delivery latency": f"p50 {centiles[49] * 1000:,.1f} ms, p99 {centiles[98] * 1000:,.1f} ms",
        "server's peak memory": "{:.0f} MB before the kill, {:.0f} MB after".format(*server.peaks_mb),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clients", type=int, default=500)
    parser.add_argument("--steps", type=int, default=20, help="in each run")
    parser.add_argument("--step-seconds", type=float, default=0.5)
    parser.add_argument("--kill-at", type=float, default=0.5, help="the share of the events seen, below 1")
    parser.add_argument("server_options", nargs="*")
    options = parser.parse_args()
    # Each client takes a descriptor here and one in the server, and some shells allow only 256.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # The system's temporary folder is often in memory, where a sync costs nothing.
    with tempfile.TemporaryDirectory(prefix=".tellask-bench-", dir=".") as name:
        folder = Path(name).resolve()
        (folder / "topology.yaml").write_text(TOPOLOGY)
        (folder / "steps.py").write_text(STEPS)
        server = Server(folder, options.server_options)
        load = asyncio.run(drive(server, options))
        if faults := faults_in(folder / "store.db", load.clients, options.steps):
            sys.exit("\n".join([*faults[:20], f"faults in all: {len(faults):,}"]))
    for title, figure in figures(load, server).items():
        print(f"{title:24}{figure}")
    print("Each key made one run, which completed. Each log is sound, and its client saw each event once, in order.")


if __name__ == "__main__":
    main()
