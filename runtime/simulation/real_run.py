"""Makes the one real run of a simulation, in a store of its own and on a clock that skips idle time."""

import time
from contextlib import suppress
from typing import Any

import pykka
from msgspec.structs import replace

from ...actors.errors import Refused
from ...actors.log.result import Result
from ...topology.specs import Entity
from ...topology.topology import Topology
from ..run import Run
from ..system import System
from ..virtual_clock import VirtualClock

HORIZON = 25
"""After the run's end, the clock skips this many times. Skips of less than a second count as that part of one."""
MAX_SKIPS = 5000
_TICK_SECONDS = 0.002


def for_simulation(topology: Topology) -> Topology:
    """Without its `schedules`, which no run causes, and without `keep`, which would remove recorded answers."""
    if not topology.schedules and all(entity.keep is None for entity in topology.entities.values()):
        return topology
    agents = {name: replace(a, keep=None) if isinstance(a, Entity) else a for name, a in topology.agents.items()}
    return topology.replace(agents=agents, schedules={})


def start_real_run(system: System, topology: Topology, input: object, *, deps: object, **options: Any) -> Run:
    """The entities get the run's `deps` and models."""
    topology = for_simulation(topology)
    if topology.entities:
        system._hosting.host(topology, deps, options.get("models"), None, max_resuming=100)
    return system.start(topology, input, deps=deps, **options)


def run_to_horizon(system: System, clock: VirtualClock, run: Run) -> Result:
    """Blocks until the run has stopped, and its entities have handled all that falls due up to the horizon."""
    run.accepted().get()
    skips, skips_after_end = 0, 0.0
    while skips < MAX_SKIPS:
        _work_until_idle(system, clock)
        running, due = [info.session for info in system.sessions("running").get()], clock._clock.next_time()
        if not running and (due is None or skips_after_end >= HORIZON):
            return run.result().get()
        if due is None:
            _refuse_endless_wait(system, running[0])
            continue
        skips += 1
        skips_after_end += 0 if run.session in running else min(1, due - clock.now())
        clock._clock.step(due)
    raise Refused(f"the run cannot be simulated: after {MAX_SKIPS:,} timers, it or one of its entities still goes on")


def _work_until_idle(system: System, clock: VirtualClock) -> None:
    """Meanwhile the clock keeps the pace of real time, so that a timeout can end a step that takes too long."""
    is_idle = False
    while not is_idle:
        idle, is_idle = system.idle(), True
        while not idle.done:
            began = time.monotonic()
            with suppress(pykka.Timeout):
                idle.get(_TICK_SECONDS)
            until = clock.now() + time.monotonic() - began
            while clock._clock.step(until):
                is_idle = False
        idle.get()


def _refuse_endless_wait(system: System, session: str) -> None:
    """No timer of the clock is left. An agent's own `timeout` may be, which takes real time."""
    for info in system.sessions().get():
        if info.status in ("waiting", "paused") and info.session != session:
            raise Refused(f"the run cannot be simulated: {session} waits for {info.session}, which is {info.status}")
    time.sleep(_TICK_SECONDS)
