"""Runs one schedule: replays the recorded run from its start on a real `System`, with faults chosen by the seed."""

import asyncio
import contextvars
import math
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from ...actors.agents.activation import RunConfig
from ...actors.errors import SessionBusy, StoreError
from ...actors.kernel.future import Future
from ...actors.log.events import Event, decode_event
from ...actors.log.result import Result
from ...actors.ports.store import Batch, Lease
from ...topology.topology import Topology
from ..run import Run
from ..stores.memory import MemoryStore
from ..system import System
from .recording import Recording
from .scheduling import EPOCH, SeededScheduler, VirtualLoop
from .stubs import StubCalls, Stubs
from .timing import Timing

STORE_FAULTS = ("refused commit", "lost reply", "crash")
MODEL_FAULT_RATE = 0.2


class Scenario(NamedTuple):
    """The recorded run to simulate. `before` is the session's log up to and including that run's `run_started`."""

    topology: Topology
    session: str
    before: tuple[bytes, ...]
    recording: Recording
    deps: object


class ScheduleResult(NamedTuple):
    """The outcome of one schedule, or of the recorded run. `result` is None only if the run hung."""

    log: list[Event]
    result: Result | None
    calls: StubCalls
    faults: Counter[str]
    timing: Timing
    hang: str | None = None
    unanswered: tuple[tuple[str, str], ...] = ()
    violations: tuple[tuple[str, str], ...] = ()
    has_deadlines: bool = False


class _FaultyStore(MemoryStore):
    def __init__(self, scenario: Scenario, simulated: Recording, loop: VirtualLoop, faults: Counter[str]) -> None:
        super().__init__()
        self.plan: dict[int, str] = {}
        """Maps a seq to the fault to inject into the commit that holds that event."""
        self.crashed = False
        self._simulated, self._loop, self._faults = simulated, loop, faults
        session, before = scenario.session, scenario.before
        (lease,) = self.acquire([session])
        assert isinstance(lease, Lease)
        first = Batch(session=session, epoch=lease.epoch, first_seq=1, events=before, time=EPOCH, status="running")
        super().commit([first])
        self.release(session)

    def commit(self, batches: Sequence[Batch]) -> list[SessionBusy | None]:
        (batch,) = batches
        if self.crashed:
            raise StoreError("the process has been killed")
        due = min((seq for seq in self.plan if seq < batch.first_seq + len(batch.events)), default=None)
        fault = None if due is None else self.plan.pop(due)
        if due is not None and fault == "crash":
            self.crashed = True
            batch = replace(batch, events=batch.events[: max(1, due - batch.first_seq + 1)], status="running", marks=())
        answers: list[SessionBusy | None] = [None]
        if fault != "refused commit":
            answers = list(super().commit([batch]))
            self._loop.clock.silent_turns = 0
            for line in () if answers[0] else batch.events:
                self._simulated.add(decode_event(line))
        if fault:
            self._faults[fault] += 1
            raise StoreError(f"a simulated fault: {fault}")
        return answers


class _System(System):
    stubs: Stubs

    def _config(self, topology: Topology, deps: object, models: Mapping[str, Any] | None) -> RunConfig:
        stubs, context, seconds = self.stubs, contextvars.copy_context(), self._cache_seconds
        config = RunConfig(topology, stubs.bindings(topology), deps, context, (), stubs.step, cache_seconds=seconds)
        return self._placer.arrange(replace(config, cache_from=0))


class _Schedule:
    def __init__(self, scenario: Scenario, loop: VirtualLoop, *, faulty: bool) -> None:
        self._scenario, self._loop, self._recorded = scenario, loop, scenario.recording
        self._simulated, self._faults = Recording(), Counter[str]()
        self._store = _FaultyStore(scenario, self._simulated, loop, self._faults)
        self._stubs = Stubs(self._recorded, self._simulated, loop, self._faults, MODEL_FAULT_RATE * faulty)
        rng, first = loop.rng, len(scenario.before) + 1
        for _ in range(rng.randint(1, 3) * faulty):
            self._store.plan[first + rng.randrange(len(self._recorded.log) + 3)] = rng.choice(STORE_FAULTS)
        self._sends_early = rng.random() < 0.5
        self._cache_seconds = rng.choice((0, math.inf))
        self._timed_out_at: int | None = None
        self._raced: set[tuple[str, int]] = set()
        loop.on_deadline = self._note_timeout

    def _note_timeout(self) -> None:
        self._timed_out_at = self._timed_out_at or len(self._scenario.before) + len(self._simulated.log) + 1

    async def run(self) -> ScheduleResult:
        result = None
        while result is None:
            self._store.crashed = False
            scheduler = SeededScheduler(self._loop)
            scheduler.raced = self._raced
            async with _System(self._store, cache_seconds=self._cache_seconds, _scheduler=scheduler) as system:
                system.stubs = self._stubs
                finished: Future[None] = Future()
                work = asyncio.create_task(self._drive(system))
                work.add_done_callback(lambda _, finished=finished: finished.resolve())  # type: ignore[misc]
                self._loop.clock.stuck.on_done(finished.resolve)
                await finished
                if not work.done():
                    work.cancel()
                    hang, self._loop.clock.stuck = self._loop.clock.stuck.get(), Future()
                    self._loop.clock.silent_turns = 0
                    return self._outcome(None, hang)
                result = work.result()
        return self._outcome(result, None)

    def _outcome(self, result: Result | None, hang: str | None) -> ScheduleResult:
        log, stubs = list(self._simulated.log), self._stubs
        return ScheduleResult(
            log,
            result,
            stubs.calls,
            self._faults,
            Timing(log, self._timed_out_at, self._raced),
            hang,
            tuple(stubs.unanswered.items()),
            tuple(stubs.violations),
            self._loop.has_deadlines,
        )

    async def _drive(self, system: System) -> Result | None:
        """Drive the run to its end, repeating the recorded resumes, approvals and messages. None after a crash."""
        scenario, simulated = self._scenario, self._simulated
        while not self._store.crashed:
            resumes = self._recorded.reopenings[len(simulated.reopenings) :] if simulated.finished else []
            if simulated.completed:  # Code that has been fixed may succeed where the recorded run failed.
                resumes = [reopening for reopening in resumes if reopening.retry_failed]
            if simulated.finished and not resumes:
                return await system.status(scenario.session)
            reopened = len(simulated.reopenings)
            with suppress(StoreError):
                retry_failed = bool(resumes) and resumes[0].retry_failed
                run = system.resume(scenario.topology, scenario.session, deps=scenario.deps, retry_failed=retry_failed)
                result = await self._answer_waits(run)
                nothing_to_resume = resumes and not result.error and len(simulated.reopenings) == reopened
                if result.status in ("waiting", "paused") or nothing_to_resume:
                    return result
        return None

    async def _answer_waits(self, run: Run) -> Result:
        messages = self._recorded.from_outside
        if self._sends_early and not self._simulated.from_outside:
            for message in messages:
                run.send(message.data, message.to)
        while (result := await run.result()).status == "waiting":
            if decided := [wait for wait in result.waits if wait.branch in self._recorded.decisions]:
                wait = self._loop.rng.choice(decided)
                decision = self._recorded.decisions[wait.branch]
                await (run.approve(wait.id, decision.by) if decision.approved else run.deny(wait.id, decision.reason))
            elif unsent := messages[len(self._simulated.from_outside) :]:
                await run.send(unsent[0].data, unsent[0].to)
            else:
                break
        return result


def run_schedule(scenario: Scenario, seed: int, *, faults: bool, instant: bool = False) -> ScheduleResult:
    """Run one seed. With `faults`, half of all seeds inject faults. With `instant`, all simulated latencies are 0."""
    loop = VirtualLoop(random.Random(seed), instant=instant)
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(_Schedule(scenario, loop, faulty=faults and loop.rng.random() < 0.5).run())
