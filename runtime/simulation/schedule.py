"""One schedule: the recorded run again from its start, on a real System, with the faults that its seed draws."""

import asyncio
import contextvars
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
from ...actors.session.messages import Ticket
from ...topology.topology import Topology
from ..run import Run
from ..stores.memory import MemoryStore
from ..system import System
from .recording import Recording
from .scheduling import EPOCH, SeededScheduler, VirtualLoop
from .stand_ins import Asked, StandIns
from .timing import Timing

STORE_FAULTS = ("refused commit", "lost reply", "crash")
MODEL_FAULT_RATE = 0.2


class Subject(NamedTuple):
    """What is simulated. `before` is the session's log up to and including the run's `run_started`."""

    topology: Topology
    session: str
    before: tuple[bytes, ...]
    recording: Recording
    deps: object


class Trace(NamedTuple):
    """What came of a schedule. There is a result unless the run hung."""

    log: list[Event]
    result: Result | None
    asked: Asked
    faults: Counter[str]
    timing: Timing
    hang: str | None = None
    unanswered: tuple[tuple[str, str], ...] = ()
    violations: tuple[tuple[str, str], ...] = ()
    has_deadlines: bool = False
    gave_up: bool = False
    """Whether a timeout in the user's own code ran out."""


class _FaultyStore(MemoryStore):
    def __init__(self, subject: Subject, own: Recording, loop: VirtualLoop, faults: Counter[str]) -> None:
        super().__init__()
        self.plan: dict[int, str] = {}
        """By seq, the fault that strikes the commit of that event."""
        self.crashed = False
        self._own, self._loop, self._faults = own, loop, faults
        session, before = subject.session, subject.before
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
                self._own.add(decode_event(line))
        if fault:
            self._faults[fault] += 1
            raise StoreError(f"a simulated fault: {fault}")
        return answers


class _System(System):
    stand_ins: StandIns

    def _ticket(self, topology: Topology, deps: object, models: Mapping[str, Any] | None) -> Ticket:
        bindings, context = self.stand_ins.bindings(topology), contextvars.copy_context()
        config = RunConfig(topology, bindings, deps, context, step_override=self.stand_ins.step)
        return Ticket(self._placer.arrange(config), Future())


class _Schedule:
    def __init__(self, subject: Subject, loop: VirtualLoop, *, faulty: bool) -> None:
        self._subject, self._loop, self._real = subject, loop, subject.recording
        self._own, self._faults = Recording(), Counter[str]()
        self._store = _FaultyStore(subject, self._own, loop, self._faults)
        self._stand_ins = StandIns(self._real, self._own, loop, self._faults, MODEL_FAULT_RATE * faulty)
        chance, first = loop.chance, len(subject.before) + 1
        for _ in range(chance.randint(1, 3) * faulty):
            self._store.plan[first + chance.randrange(len(self._real.log) + 3)] = chance.choice(STORE_FAULTS)
        self._sends_early = chance.random() < 0.5
        self._gave_up_at: int | None = None
        loop.on_deadline = self._give_up

    def _give_up(self) -> None:
        self._gave_up_at = self._gave_up_at or len(self._subject.before) + len(self._own.log) + 1

    async def run(self) -> Trace:
        result = None
        while result is None:
            self._store.crashed = False
            async with _System(self._store, _scheduler=SeededScheduler(self._loop)) as system:
                system.stand_ins = self._stand_ins
                over: Future[None] = Future()
                work = asyncio.create_task(self._see_through(system))
                work.add_done_callback(lambda _, over=over: over.resolve())  # type: ignore[misc]
                self._loop.clock.stuck.on_done(over.resolve)
                await over
                if not work.done():
                    work.cancel()
                    hang, self._loop.clock.stuck = self._loop.clock.stuck.get(), Future()
                    self._loop.clock.silent_turns = 0
                    return self._trace(None, hang)
                result = work.result()
        return self._trace(result, None)

    def _trace(self, result: Result | None, hang: str | None) -> Trace:
        world = self._stand_ins
        return Trace(
            list(self._own.log),
            result,
            world.asked,
            self._faults,
            Timing(list(self._own.log), self._gave_up_at),
            hang,
            tuple(world.unanswered.items()),
            tuple(world.violations),
            self._loop.has_deadlines,
            self._gave_up_at is not None,
        )

    async def _see_through(self, system: System) -> Result | None:
        """Resume until the run stops for good, doing what the recorded run's callers did. None after a crash."""
        subject, own = self._subject, self._own
        while not self._store.crashed:
            again = self._real.reopenings[len(own.reopenings) :] if own.finished else []
            if own.completed:  # Mended code may not fail where the recorded run did.
                again = [reopening for reopening in again if reopening.retry_failed]
            if own.finished and not again:
                return await system.status(subject.session)
            reopened = len(own.reopenings)
            with suppress(StoreError):
                retry_failed = bool(again) and again[0].retry_failed
                run = system.resume(subject.topology, subject.session, deps=subject.deps, retry_failed=retry_failed)
                result = await self._answer_waits(run)
                nothing_to_resume = again and not result.error and len(own.reopenings) == reopened
                if result.status in ("waiting", "paused") or nothing_to_resume:
                    return result
        return None

    async def _answer_waits(self, run: Run) -> Result:
        letters = self._real.from_outside
        if self._sends_early and not self._own.from_outside:
            for letter in letters:
                run.send(letter.data, letter.to)
        while (result := await run.result()).status == "waiting":
            if decided := [wait for wait in result.waits if wait.branch in self._real.decisions]:
                wait = self._loop.chance.choice(decided)
                decision = self._real.decisions[wait.branch]
                await (run.approve(wait.id, decision.by) if decision.approved else run.deny(wait.id, decision.reason))
            elif unsent := letters[len(self._own.from_outside) :]:
                await run.send(unsent[0].data, unsent[0].to)
            else:
                break
        return result


def run_schedule(subject: Subject, seed: int, *, faults: bool, instant: bool = False) -> Trace:
    """Half of the seeds draw faults. With `instant`, no commit, request, tool or step takes any time."""
    loop = VirtualLoop(random.Random(seed), instant=instant)
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(_Schedule(subject, loop, faulty=faults and loop.chance.random() < 0.5).run())
