"""The search for a schedule under which a topology behaves differently."""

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
from .comparison import Difference, compare
from .foreign import portable_locks, refuse_foreign_objects, refuse_running_loop
from .recording import Recording
from .schedule import Scenario, ScheduleResult, run_schedule
from .timing import Timing

DEFAULT_SEEDS = 100
REFERENCE_SEED = 0
"""The seed of the schedule that all others are compared with. It has no faults, and is compared with the recording."""

_SETTLED = ("completed", "failed", "waiting")
"""The statuses of a recorded run that was not stopped early, so that a schedule should end the same way."""
NOTHING_COMPARED = (
    "NO SCHEDULE WAS COMPARED IN FULL: a timing decision fell otherwise in each, so a race in what follows from one "
    "would not have been found. Try more seeds, or simulate that part alone"
)


@dataclass
class Report:
    """What a search found. Of its `schedules`, `compared` were compared in full, and the rest only in part."""

    result: Result
    """The result of the recorded run."""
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
    refuse_running_loop("simulate")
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
    before, run_log = log[:start], [event for event in log[start : result.seq] if event.run]
    scenario = Scenario(topology, result.session, tuple(map(encode_event, before)), Recording(run_log), deps)
    if violations := check_log(log):
        raise Divergence(REFERENCE_SEED, Difference(f"the recorded log is not sound: {violations[0]}", ""), log)
    real, report = ScheduleResult(run_log, result, {}, Counter(), Timing(run_log, None)), Report(result)

    def attempt(seed: int, *, instant: bool = False) -> ScheduleResult:
        outcome = run_schedule(scenario, seed, faults=faults and seed != REFERENCE_SEED, instant=instant)
        refuse_foreign_objects(outcome.log, run_log)
        if found := _find_fault(outcome, before, real):
            raise Divergence(seed, found, outcome.log)
        return outcome

    def check_against(expected: ScheduleResult, seed: int, outcome: ScheduleResult) -> bool:
        """Raise `Divergence` if the two runs differ. Otherwise return whether they were compared in full."""
        in_full, found = compare(expected, outcome)
        if found is None:
            return in_full
        if expected is not real:
            raise Divergence(seed, found, outcome.log)
        if outcome.has_deadlines:  # A user's timeout may have expired in the recorded run, and no log shows that.
            return False
        raise Divergence(seed, found._replace(what=f"against the recorded run, {found.what}"), outcome.log)

    with virtual_sleep(), portable_locks():
        reference = attempt(REFERENCE_SEED)
        if reference.timing.timed_out_at:  # With an expired timeout in it, nothing could be compared in full.
            reference = attempt(REFERENCE_SEED, instant=True)
        for seed in seeds:
            outcome = reference if seed == REFERENCE_SEED else attempt(seed)
            compared = check_against(reference, seed, outcome)
            if result.status in _SETTLED and not (
                compared and outcome.result and outcome.result.status == result.status
            ):
                compared = check_against(real, seed, outcome) or compared
            report.schedules += 1
            report.compared += compared
            report.faults += outcome.faults
            report.log = outcome.log
            progress()
    # Compare with the recorded run last: a difference between two seeds is more useful, since both can be replayed.
    if result.status in _SETTLED:
        check_against(real, REFERENCE_SEED, reference)
    return report


def _find_fault(outcome: ScheduleResult, before: list[Event], real: ScheduleResult) -> Difference | None:
    """Find a fault that needs no comparison: a broken invariant, a hang, or a request that was never recorded."""

    def at(branch: str, what: str) -> Difference:
        return Difference(what, branch, next((e for e in reversed(outcome.log) if e.branch == branch), None))

    if outcome.violations:
        return at(*outcome.violations[0])
    if violations := check_log([*before, *outcome.log]):
        event = next(event for event in outcome.log if event.seq == violations[0].seq)
        return Difference(f"the log breaks a rule: {violations[0].rule}", event.branch, event)
    if outcome.hang is None:
        return None
    if not outcome.unanswered:
        ended = {event.branch for event in outcome.log if event.kind in ("agent_finished", "tool_returned")}
        begun = [event.branch for event in outcome.log if event.branch and event.branch not in ended]
        return at(begun[-1] if begun else "", f"the run hangs: {outcome.hang}")
    if real.result is None or real.result.status not in _SETTLED:
        return None  # The recorded run was stopped early, so its later answers are missing.
    if outcome.has_deadlines or real.timing.sources(outcome.timing) or outcome.timing.sources(real.timing):
        return None  # Timing took the schedule off the recorded path, where the recording has no answers.
    if _waits_for_limiter(outcome):
        return None
    branch, what = outcome.unanswered[0]
    return at(branch, f"it asks for {what}, which the recorded run never did")


def _waits_for_limiter(outcome: ScheduleResult) -> bool:
    """Whether an llm agent is waiting for the limiter. An unanswerable request never frees its slot there."""
    kinds: dict[str, str] = {}
    for event in outcome.log:
        if event.kind in ("agent_started", "tool_called", "approval_requested"):
            kinds[event.branch] = getattr(event, "type", "tool")
        elif event.kind in ("agent_finished", "tool_returned"):
            kinds.pop(event.branch, None)
    busy = {path.rpartition("/")[0] for path in kinds} | {branch for branch, _ in outcome.unanswered}
    return any(traits_of(kind).converses and path not in busy for path, kind in kinds.items())
