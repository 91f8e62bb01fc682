"""Runs one schedule: replays the recorded run from its start on a real `System`, with faults chosen by the seed."""

import asyncio
import math
import random
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ...actors.agents.activation import RunConfig
from ...actors.agents.flow.streaming.contexts import SinkContext
from ...actors.errors import StoreError
from ...actors.kernel.future import Future
from ...actors.log.result import Result
from ...actors.services.hosts import Host
from ...topology.topology import Topology
from ..run import Run
from ..system import System
from .bindings import stub_bindings
from .comparing.outcome import Outcome, outcome_of
from .recording import Recording, Scenario
from .scheduling import EPOCH, SeededScheduler, VirtualLoop
from .store import FAULTS, SimulatedStore
from .stubs import Stubs

MODEL_FAULT_RATE = 0.2


class _System(System):
    scenario: Scenario
    stubs_of: Callable[[str], Stubs]

    def _config(self, topology: Topology, deps: object, models: Mapping[str, Any] | None) -> RunConfig:
        return self._config_of(self.scenario.reach.result.session)

    def host_entities(self) -> None:
        configs: dict[str, RunConfig] = {}

        async def configure(tenant: str | None, session: str) -> RunConfig:
            return configs.get(session) or configs.setdefault(session, self._config_of(session))

        if self.scenario.topology.entities:
            self._hosting.add(Host(self._config_of(""), configure))

    def _config_of(self, session: str) -> RunConfig:
        scenario, stubs_of = self.scenario, self.stubs_of

        async def sink(ctx: SinkContext[Any], result: object) -> int:
            return await stubs_of(session).sink(ctx, result)

        config = RunConfig(
            scenario.topology,
            stub_bindings(scenario.topology, scenario.tool_uses, lambda: stubs_of(session)),
            scenario.deps,
            self._secrets.context(),
            step_override=lambda event, call: stubs_of(session).step(event, call),
            source_override=lambda ctx, input: stubs_of(session).source(ctx, input),
            sink_override=sink,
            cache_seconds=self._cache_seconds,
            cache_from=0,
            secrets=self._secrets,
        )
        return self._placer.arrange(config)


class _Schedule:
    def __init__(self, scenario: Scenario, loop: VirtualLoop, *, faulty: bool, in_order: bool) -> None:
        self._scenario, self._loop, self._faults = scenario, loop, Counter[str]()
        self._store = SimulatedStore(scenario, loop, self._faults, in_order=in_order)
        self._session, run = scenario.reach.result.session, str(scenario.reach.result.run)
        self._recorded, self._simulated = scenario.recordings[run], self._store.runs[run]
        self._stubs: dict[str, Stubs] = {}
        self._model_fault_rate = MODEL_FAULT_RATE * faulty
        rng, events = loop.rng, sum(len(recording.log) for recording in scenario.recordings.values())
        # An entity's run that is cut off three times in a row is paused.
        for _ in range(rng.randint(1, 2 if scenario.reach.entities else 3) * faulty):
            self._store.plan[rng.randrange(events + 3)] = rng.choice(FAULTS)
        self._sends_early = rng.random() < 0.5
        self._cache_seconds = rng.choice((0, math.inf))
        self._timed_out_at: int | None = None
        self._raced: set[tuple[str, int]] = set()
        loop.on_deadline = self._note_timeout

    def _note_timeout(self) -> None:
        self._timed_out_at = self._timed_out_at or self._scenario.reach.started.seq + len(self._simulated.log) + 1

    def _stubs_of(self, session: str) -> Stubs:
        if (run := self._store.last_run[session]) not in self._stubs:
            recorded = self._scenario.recordings.get(run) or Recording()
            self._stubs[run] = Stubs(recorded, self._store.runs[run], self._loop, self._faults, self._model_fault_rate)
        return self._stubs[run]

    async def run(self) -> Outcome:
        while True:
            self._store.crashed = Future()
            scheduler = SeededScheduler(self._loop)
            scheduler.raced = self._raced
            async with _System(
                self._store, secrets=self._scenario.secrets, cache_seconds=self._cache_seconds, _scheduler=scheduler
            ) as system:
                system.scenario, system.stubs_of = self._scenario, self._stubs_of
                finished: Future[None] = Future()
                work = asyncio.create_task(self._drive_all(system))
                work.add_done_callback(lambda _, finished=finished: finished.resolve())  # type: ignore[misc]
                self._loop.clock.stuck.on_done(finished.resolve)
                self._store.crashed.on_done(finished.resolve)
                await finished
                work.cancel()
                if self._store.crashed.done:
                    continue
                if work.done():
                    return self._outcome(work.result(), None)
                hang, self._loop.clock.stuck = self._loop.clock.stuck.get(), Future()
                self._loop.clock.silent_turns = 0
                return self._outcome(None, hang)

    def _outcome(self, result: Result | None, hang: str | None) -> Outcome:
        logs, raced = {session: list(log) for session, log in self._store.logs.items()}, frozenset(self._raced)
        self._store.plan.clear()
        outcome = outcome_of(self._scenario, logs, result, self._stubs, self._timed_out_at, raced)
        return outcome._replace(faults=self._faults, hang=hang, has_deadlines=self._loop.has_deadlines)

    async def _drive_all(self, system: _System) -> Result:
        system.host_entities()
        result = await self._drive(system)
        while self._store.busy_entity():
            await self._store.changed
        return result

    async def _drive(self, system: System) -> Result:
        """Drive the run to its end, repeating the recorded resumes, approvals and messages."""
        scenario, simulated = self._scenario, self._simulated
        while True:
            resumes = self._recorded.reopenings[len(simulated.reopenings) :] if simulated.finished else []
            if simulated.completed:  # Code that has been fixed may succeed where the recorded run failed.
                resumes = [reopening for reopening in resumes if reopening.retry_failed]
            if simulated.finished and not resumes:
                return await system.status(self._session)
            reopened = len(simulated.reopenings)
            with suppress(StoreError):
                retry_failed = bool(resumes) and resumes[0].retry_failed
                run = system.resume(scenario.topology, self._session, retry_failed=retry_failed)
                result = await self._answer_waits(run)
                nothing_to_resume = resumes and not result.error and len(simulated.reopenings) == reopened
                if result.status in ("waiting", "paused") or nothing_to_resume:
                    return result

    async def _answer_waits(self, run: Run) -> Result:
        messages = self._recorded.from_outside
        if self._sends_early and not self._simulated.from_outside:
            for message in messages:
                run.send(message.data, message.to)
        while (result := await run.result()).status == "waiting":
            if decided := [wait for wait in result.waits if wait.branch in self._recorded.decisions]:
                wait = self._loop.rng.choice(decided)
                decision = self._recorded.decisions[wait.branch]
                await run._decide(
                    wait.id, decision.approved, decision.by, decision.reason, decision.args_json, decision.result
                )
            elif unsent := messages[len(self._simulated.from_outside) :]:
                await run.send(unsent[0].data, unsent[0].to)
            else:
                break
        return result


def run_schedule(scenario: Scenario, seed: int, *, faults: bool, in_order: bool, instant: bool = False) -> Outcome:
    """Run one seed. With `faults`, half of all seeds inject faults. With `instant`, all simulated latencies are 0.

    With `in_order`, entities get their messages in the recorded order.
    """
    reach = scenario.reach
    # A message may be for a time of day, so the clock starts where the recorded one did.
    loop = VirtualLoop(random.Random(seed), instant=instant, epoch=reach.started.time if reach.entities else EPOCH)
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(_Schedule(scenario, loop, faulty=faults and loop.rng.random() < 0.5, in_order=in_order).run())
