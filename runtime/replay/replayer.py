"""Replays the runs of sessions, one at a time and each on a virtual loop of its own."""

import asyncio
import contextvars
import os
import random
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from functools import lru_cache, partial

from msgspec.structs import replace

from ...actors.agents.activation import RunConfig
from ...actors.errors import Refused, StoreError, SystemClosed, UnknownSession
from ...actors.kernel.actor import Stop
from ...actors.kernel.dispatcher import Kernel
from ...actors.kernel.future import Future
from ...actors.kernel.lockstep import virtual_sleep
from ...actors.log.addresses import Address
from ...actors.log.events import Event, RunStarted
from ...topology.load.text import name_of
from ...topology.specs import LLM, Limits, Map
from ...topology.topology import Topology
from ..arguments import identifier
from ..batches.wrapping import as_recorded
from ..secrets import GivenSecrets, checked_secrets
from ..simulation.bindings import stub_bindings
from ..simulation.foreign import portable_locks, refuse_running_loop
from ..simulation.recording import Recording
from ..simulation.scheduling import SeededScheduler, VirtualLoop
from ..simulation.stubs import Stubs
from ..system import System
from .findings import Departure, Finding, Replayed
from .finished import FinishedPlayback
from .recorded import RecordedRun, runs_in
from .saved_log import read_log, whole
from .stored import stored_runs
from .unfinished import UnfinishedPlayback

THREADS = 64


class Replayer:
    """Adds up what it finds in `replayed`. `on_run` hears of each run that has been replayed, and of its finding."""

    def __init__(
        self,
        topology: Topology,
        deps: object,
        on_run: Callable[[Finding | None], None] = lambda finding: None,
        secrets: GivenSecrets = (),
    ) -> None:
        self.replayed = Replayed()
        self._name = topology.name
        self._topology = topology
        self._unlimited = lru_cache(64)(_unlimited)
        self._deps = deps
        self._secrets = checked_secrets(secrets)
        self._on_run = on_run

    def replay_unfinished(self, system: System) -> None:
        """The last run of each session of this topology, if it could still go on."""
        for info in system.sessions().get():
            if info.status in ("idle", "completed", "cancelled") or (
                info.status == "failed" and Address.of(info.session)
            ):
                continue
            if info.topology != self._name:
                self.replayed.passed_over[str(info.topology)] += 1
                continue
            try:
                for run in stored_runs(system, info.session, keep_attempts=False):
                    if run.can_go_on:  # It may have finished since it was listed.
                        self._replay(info.session, run)
            except UnknownSession:
                pass  # It has been deleted since.
            except StoreError as error:
                unread = partial(Finding, kind="unchecked", run=None, number=None, branch="")
                self._add(unread(session=info.session, status=info.status, message=str(error)))

    def replay_session(self, system: System, session: str) -> None:
        if (info := system.info(session).get()) and info.status == "idle":
            raise Refused(f"the session {session!r} has had no run")
        self._replay_runs(session, stored_runs(system, session, keep_attempts=True), info.topology if info else None)

    def replay_log(self, log: str | os.PathLike[str] | Iterable[Event], session: str | None) -> None:
        """A log does not hold its session's id. A session that was not given one has that of its first run."""
        path = os.fspath(log) if isinstance(log, str | os.PathLike) else None
        events = read_log(path) if path is not None else whole(log)  # type: ignore[arg-type]
        starts = [event for event in events if isinstance(event, RunStarted)]
        label = name_of(path) if session is None and path is not None else None
        if session is None and (message := starts[0].message):
            session = Address(starts[0].tenant, starts[0].topology, message.entity, message.key).session
        elif session is None:
            session = str(starts[0].run)
        elif not (isinstance(session, str) and Address.of(session)):
            session = identifier(session, "a session id")
        self._replay_runs(session, runs_in(events, keep_attempts=True), starts[-1].topology, label)

    def _replay_runs(
        self, session: str, runs: Iterable[RecordedRun], topology: str | None, label: str | None = None
    ) -> None:
        """The topology stands for that of the last run, whatever its name, as it does on resuming."""
        for run in runs:
            if run.is_last or run.record.started.topology == topology:
                self._replay(session, run, label)
            else:
                self.replayed.passed_over[run.record.started.topology] += 1

    def _replay(self, session: str, run: RecordedRun, label: str | None = None) -> None:
        loop = VirtualLoop(random.Random(0), instant=True)
        with virtual_sleep(), portable_locks(), asyncio.Runner(loop_factory=lambda: loop) as runner:
            finding = runner.run(self._play(loop, session, run), context=self._secrets.context())
        self._add(replace(finding, session=label) if finding and label else finding)

    async def _play(self, loop: VirtualLoop, session: str, run: RecordedRun) -> Finding | None:
        # Wide enough for all of the log's branches at once. A power of two, so that few copies are made.
        branches = run.record.branches
        queued = sum(len(branch.stream.unfinished) for branch in branches.values() if branch.stream)
        width = 1 << (len(branches) + queued + len(run.attempts) + len(run.calls)).bit_length()
        topology = self._unlimited(as_recorded(self._topology, run.record.started), width)
        # No request reaches a stub. They give the tools' signatures, and need no key and no server.
        stubs = Stubs(Recording(), Recording(), loop, Counter(), 0)
        context = contextvars.copy_context()
        bindings = stub_bindings(topology, run.tool_uses.values(), lambda: stubs)
        # No sink is reached either, since the playback has no results to deliver.
        config = RunConfig(
            topology,
            bindings,
            self._deps,
            context,
            step_override=stubs.step,
            source_override=_held,
            secrets=self._secrets,
        )
        kernel = Kernel(SeededScheduler(loop), THREADS, SystemClosed)
        kernel.run_here()
        playback = (UnfinishedPlayback if run.can_go_on else FinishedPlayback)(kernel, loop, session, run, config)
        try:
            playback.begin()
            finding = playback.conclude(await loop.clock.until_idle(lambda: playback.is_over))
            self.replayed.unused_branches += playback.unused_branches
            playback.tell_self(Stop())
            await loop.clock.until_idle(lambda: playback.has_stopped)
        finally:
            playback.terminate()
            kernel.close()
        return finding

    def _add(self, finding: Finding | None) -> None:
        self.replayed.runs += 1
        self.replayed.findings += [finding] if finding else []
        self._on_run(finding)


def replay(
    topology: Topology,
    log: str | os.PathLike[str] | Iterable[Event] | None = None,
    *,
    session: str | None = None,
    unfinished: System | None = None,
    recorded: tuple[System, str] | None = None,
    deps: object = None,
    secrets: GivenSecrets | None = None,
) -> Replayed:
    """Run this topology's code on a record, with no model, tool, step, source or sink. Raises `Departure`.

    `log` is a file that `tellask log --json` wrote, or a session's events, and `session` is its id if the code reads
    that. In place of a log, `unfinished` is a system whose store has runs that could still go on, or `recorded` is
    a system and the id of one of its sessions. The `secrets` are by default that system's. It blocks, so call it from
    plain code.
    """
    refuse_running_loop("replay")
    if not isinstance(topology, Topology):
        raise Refused(f"a Topology is needed, such as tellask.load gives, not {topology!r:.80}")
    if secrets is None:
        secrets = getattr(recorded[0] if recorded else unfinished, "_given_secrets", ())
    replayer = Replayer(topology, deps, secrets=secrets)
    if recorded is not None:
        if (log, session, unfinished) != (None, None, None):
            raise Refused("`recorded` takes the place of a log, its session and `unfinished`")
        replayer.replay_session(*recorded)
    elif isinstance(unfinished, System) and log is None and session is None:
        replayer.replay_unfinished(unfinished)
    elif unfinished is None and isinstance(log, str | os.PathLike | Iterable) and not isinstance(log, Future):
        replayer.replay_log(log, session)
    else:
        raise Refused("give replay either a log, which is a path or a list of events, or a System as `unfinished`")
    if replayer.replayed.findings:
        raise Departure(replayer.replayed)
    return replayer.replayed


async def _held(ctx: object, input: object) -> AsyncIterator[object]:
    """A source whose next item never comes."""
    yield await Future[object]()


def _unlimited(topology: Topology, width: int) -> Topology:
    """A held branch never ends. It must not time out, nor keep a slot from a branch that the log has."""
    agents = {}
    for name, spec in topology.agents.items():
        agents[name] = replace(spec, timeout=None, retry=spec.retry and replace(spec.retry, backoff=0))
        if isinstance(spec, Map | LLM):
            agents[name] = replace(agents[name], max_concurrency=width)
    return topology.replace(agents=agents, limits=Limits(max_depth=topology.limits.max_depth))
