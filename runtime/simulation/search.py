"""The search for a schedule under which a topology behaves differently."""

import asyncio
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ...actors.errors import Refused
from ...actors.kernel.lockstep import virtual_sleep
from ...actors.log.events import Event, RunStarted, encode_event
from ...actors.log.result import Result
from ...topology.specs import traits_of
from ...topology.topology import Topology
from ..arguments import count
from ..console.text import event_line
from ..resources import ModelChoice
from ..system import System
from .checker import check_log
from .comparison import Difference, compare, timing_differs
from .foreign import portable_locks, refuse_foreign_objects
from .recording import Recording
from .schedule import Subject, Trace, run_schedule
from .timing import Timing

DEFAULT_SEEDS = 100
REFERENCE_SEED = 0
"""The schedule that the others are held to. It has no faults, and is itself held to the recorded run."""

_WHOLE = ("completed", "failed", "waiting")
"""The statuses of a recorded run that went as far as it could."""
_AGAINST_REAL = "against the recorded run, "
NOTHING_COMPARED = (
    "NO SCHEDULE WAS COMPARED IN FULL: a timing decision fell otherwise in each, so a race in what follows from one "
    "would not have been found. Try more seeds, or simulate that part alone"
)


@dataclass
class Report:
    """`compared` of the `schedules` were compared in full, and the rest only where timing cannot have reached."""

    result: Result
    """The recorded run's."""
    schedules: int = 0
    compared: int = 0
    faults: Counter[str] = field(default_factory=Counter)
    log: list[Event] = field(default_factory=list, repr=False)
    """The last schedule's events."""

    def __str__(self) -> str:
        faults = ", ".join(f"{kind}: {number:,}" for kind, number in sorted(self.faults.items())) or "none"
        obey = "schedule obeys" if self.schedules == 1 else "schedules obey"
        give = "gives" if self.compared == 1 else "give"
        lines = [f"{self.schedules:,} {obey} the log's rules, and {self.compared:,} {give} the same result"]
        if other := self.schedules - self.compared:
            were = "was" if other == 1 else "were"
            lines.append(
                f"{other:,} {were} compared in part: a timing decision fell otherwise, or a crash cut a tool short"
            )
        if not self.compared:
            lines.append(NOTHING_COMPARED)
        return "\n".join([*lines, f"faults: {faults}"])


class Divergence(AssertionError):
    """A schedule differed, hung, or broke a rule of the log. `event` is the first that differs, in `log`."""

    def __init__(self, seed: int, found: Difference, log: list[Event]) -> None:
        lines = [f"seed {seed}: {found.what}", *([f"branch:   {found.branch}"] if found.branch else [])]
        lines += [f"event:    {event_line(found.event).strip()}"] if found.event else []
        lines += [f"expected: {event_line(found.expected).strip()}"] if found.expected else []
        super().__init__("\n".join(lines))
        self.seed, self.branch, self.event, self.log = seed, found.branch, found.event, log


def simulate(
    topology: Topology,
    input: object = None,
    *,
    seeds: int | None = None,
    seed: int | None = None,
    faults: bool = True,
    models: Mapping[str, ModelChoice] | None = None,
    state: Mapping[str, object] | None = None,
    deps: object = None,
    recorded: tuple[System, str] | None = None,
    allow_failure: bool = False,
) -> Report:
    """Run a topology once for real, then replay its answers under the seeds 1 to `seeds` (100), or else under `seed`.

    With `recorded`, a system and a session's id, that session's last run takes the place of the real one.
    Raises `Divergence` at the first schedule that differs, and otherwise `AssertionError` if the recorded run failed,
    unless `allow_failure` is set. It blocks, so call it from plain code.
    """
    if _in_a_loop():
        raise Refused(
            "simulate blocks and runs loops of its own: in a coroutine, await asyncio.to_thread(simulate, ...)"
        )
    chosen = seeds_of(seeds, seed)
    if recorded is not None:
        if input is not None or models or state:
            raise Refused("a recorded run has its input, state and answers already")
        system, session = recorded
        result, log = system.status(session).get(), system.events(session).get()
    else:
        with portable_locks(), System("memory") as system:
            run = system.start(
                topology, input, session="simulation", state=state, deps=deps, models=models, request_id="real"
            )
            result = run.result().get()
            log = system.events(result.session).get()
    report = search(topology, result, log, chosen, faults=faults, deps=deps)
    if result.status == "failed" and not allow_failure:
        raise AssertionError(
            f"the recorded run failed, so the search tried little: {result.error}\n"
            "Pass allow_failure=True if it is meant to fail"
        )
    if not report.compared and seed is None:
        warnings.warn(NOTHING_COMPARED, RuntimeWarning, stacklevel=2)
    return report


def _in_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def seeds_of(seeds: int | None, seed: int | None) -> Sequence[int]:
    if seed is None:
        return range(1, count(DEFAULT_SEEDS if seeds is None else seeds, "seeds", 1) + 1)
    if seeds is not None:
        raise Refused("give `seeds` to search, or `seed` to replay one schedule, not both")
    return [count(seed, "the seed")]


def search(
    topology: Topology,
    result: Result,
    log: list[Event],
    seeds: Sequence[int],
    *,
    faults: bool,
    deps: object,
    progress: Callable[[], None] = lambda: None,
) -> Report:
    start = next((event.seq for event in log if isinstance(event, RunStarted) and event.run == result.run), None)
    if start is None:
        raise Refused(f"the session {result.session!r} has had no run")
    before, own = log[:start], [event for event in log[start : result.seq] if event.run]
    subject = Subject(topology, result.session, tuple(map(encode_event, before)), Recording(own), deps)
    if violations := check_log(log):
        raise Divergence(REFERENCE_SEED, Difference(f"the recorded log is not sound: {violations[0]}", ""), log)
    real, report = Trace(own, result, {}, Counter(), Timing(own, None)), Report(result)

    def attempt(seed: int, *, instant: bool = False) -> Trace:
        trace = run_schedule(subject, seed, faults=faults and seed != REFERENCE_SEED, instant=instant)
        refuse_foreign_objects(trace.log, own)
        if found := _breach(trace, before, real):
            raise Divergence(seed, found, trace.log)
        return trace

    def hold_to(expected: Trace, seed: int, trace: Trace) -> bool:
        """Whether they could be compared in full."""
        in_full, found = compare(expected, trace)
        if found is None:
            return in_full
        if expected is not real:
            raise Divergence(seed, found, trace.log)
        if trace.has_deadlines:  # One of them may have run out in the recorded run, whose log would not show it.
            return False
        raise Divergence(seed, found._replace(what=_AGAINST_REAL + found.what), trace.log)

    with virtual_sleep(), portable_locks():
        reference = attempt(REFERENCE_SEED)
        if reference.gave_up:  # Or no schedule could be compared with it in full.
            reference = attempt(REFERENCE_SEED, instant=True)
        for seed in seeds:
            trace = reference if seed == REFERENCE_SEED else attempt(seed)
            compared = hold_to(reference, seed, trace)
            if result.status in _WHOLE and not (compared and trace.result and trace.result.status == result.status):
                compared = hold_to(real, seed, trace) or compared
            report.schedules += 1
            report.compared += compared
            report.faults += trace.faults
            report.log = trace.log
            progress()
    # Last, because a difference between two seeds can be replayed, and the real run's schedule cannot.
    if result.status in _WHOLE:
        hold_to(real, REFERENCE_SEED, reference)
    return report


def _breach(trace: Trace, before: list[Event], real: Trace) -> Difference | None:
    """What is wrong with a schedule in itself."""

    def at(branch: str, what: str) -> Difference:
        return Difference(what, branch, next((e for e in reversed(trace.log) if e.branch == branch), None))

    if trace.violations:
        return at(*trace.violations[0])
    if violations := check_log([*before, *trace.log]):
        event = next(event for event in trace.log if event.seq == violations[0].seq)
        return Difference(f"the log breaks a rule: {violations[0].rule}", event.branch, event)
    if trace.hang is None:
        return None
    if not trace.unanswered:
        ended = {event.branch for event in trace.log if event.kind in ("agent_finished", "tool_returned")}
        begun = [event.branch for event in trace.log if event.branch and event.branch not in ended]
        return at(begun[-1] if begun else "", f"the run hangs: {trace.hang}")
    if real.result is None or real.result.status not in _WHOLE or trace.has_deadlines or timing_differs(real, trace):
        return None  # It has left the recorded path for a good reason, and there are no answers here.
    if _starved(trace):
        return None
    branch, what = trace.unanswered[0]
    return at(branch, f"it asks for {what}, which the recorded run never did")


def _starved(trace: Trace) -> bool:
    """Whether an llm agent queues for a permit. A request that has no answer keeps its own, as no real one would."""
    kinds: dict[str, str] = {}
    for event in trace.log:
        if event.kind in ("agent_started", "tool_called", "approval_requested"):
            kinds[event.branch] = getattr(event, "type", "tool")
        elif event.kind in ("agent_finished", "tool_returned"):
            kinds.pop(event.branch, None)
    busy = {path.rpartition("/")[0] for path in kinds} | {branch for branch, _ in trace.unanswered}
    return any(traits_of(kind).converses and path not in busy for path, kind in kinds.items())
