"""The search for a schedule under which a topology behaves differently."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ...actors.errors import Refused
from ...actors.kernel.lockstep import virtual_sleep
from ...actors.log.addresses import Address
from ...actors.log.events import Event
from ...actors.log.result import Result
from ...actors.secrets.secrets import Secrets
from ...topology.topology import Topology
from ..arguments import count
from ..batches.wrapping import as_recorded
from ..console.event_text import event_line
from ..resources import ModelChoice
from ..secrets import GivenSecrets, checked_secrets
from ..system import System
from ..virtual_clock import VirtualClock
from .comparing.faults import broken_rule, find_fault
from .comparing.outcome import Outcome, outcome_of
from .comparing.runs import Difference
from .comparing.schedules import differs_in_timing, has_true_answers, judge, reordered
from .foreign import portable_locks, refuse_foreign_objects, refuse_running_loop
from .reach import SETTLED, Reach, read_reach
from .real_run import for_simulation, run_to_horizon, start_real_run
from .recording import Scenario
from .schedule import run_schedule

DEFAULT_SEEDS = 100
REFERENCE_SEED = 0
"""The seed of the schedule that all others are compared with. It has no faults, and is compared with the recording."""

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
    entities: int = 0
    """How many entities the run has reached."""
    undelivered: int = 0
    """How many of its messages lay beyond the horizon."""

    def __str__(self) -> str:
        faults = ", ".join(f"{kind}: {number:,}" for kind, number in sorted(self.faults.items())) or "none"
        obey = "schedule obeys" if self.schedules == 1 else "schedules obey"
        give = "gives" if self.compared == 1 else "give"
        lines = [f"{self.schedules:,} {obey} the log's rules, and {self.compared:,} {give} the same result"]
        if other := self.schedules - self.compared:
            were = "was" if other == 1 else "were"
            why = "a timing decision fell otherwise, or a crash cut a tool short"
            why += ", or another order of messages needed an answer that was not recorded" if self.entities else ""
            lines.append(f"{other:,} {were} compared in part: {why}")
        if self.entities:
            lines.append(f"entities reached: {self.entities:,}, messages beyond the horizon: {self.undelivered:,}")
        if not self.compared:
            lines.append(NOTHING_COMPARED)
        return "\n".join([*lines, f"faults: {faults}"])


class Divergence(AssertionError):
    """A schedule differed, hung, or broke a rule of the log. `event` is the first that differs, in `log`.

    If that is an entity's log, `entity` is that entity's session.
    """

    def __init__(self, seed: int, found: Difference, log: list[Event]) -> None:
        lines = [f"seed {seed}: {found.what}", *([f"entity:   {Address.of(found.session)}"] if found.session else [])]
        lines += [f"branch:   {found.branch}"] if found.branch else []
        lines += [f"event:    {event_line(found.event).strip()}"] if found.event else []
        lines += [f"expected: {event_line(found.expected).strip()}"] if found.expected else []
        super().__init__("\n".join(lines))
        self.seed, self.branch, self.event, self.log = seed, found.branch, found.event, log
        self.entity = found.session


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
    secrets: GivenSecrets | None = None,
) -> Report:
    """Run a topology once for real, then replay its answers under the seeds 1 to `seeds` (100), or else under `seed`.

    With `recorded`, a system and a session's id, that session's last run takes the place of the real one.
    The `secrets` are by default that system's.
    Raises `Divergence` at the first schedule that differs, and otherwise `AssertionError` if the recorded run failed,
    unless `allow_failure` is set. It blocks, so call it from plain code.
    """
    refuse_running_loop("simulate")
    chosen = seeds_of(seeds, seed)
    if recorded is not None:
        if input is not None or models or state:
            raise Refused("a recorded run has its input, state and answers already")
        system, session = recorded
        secrets = system._given_secrets if secrets is None else secrets
        reach = read_reach(system, system.status(session).get(), is_alone=False)
    else:
        secrets = () if secrets is None else secrets
        with portable_locks(), System("memory", secrets=secrets, clock=(clock := VirtualClock())) as system:
            run = start_real_run(
                system, topology, input, deps=deps, session="simulation", state=state, models=models, request_id="real"
            )
            reach = read_reach(system, run_to_horizon(system, clock, run), is_alone=True)
    report, result = search(topology, reach, chosen, faults=faults, deps=deps, secrets=secrets), reach.result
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


def _require_masked(secrets: Secrets, log: Iterable[Event], started: Event) -> None:
    """A schedule would mask what the recorded run did not, and so differ from it with no race."""
    if found := next((event for event in (started, *log) if secrets.are_in(event)), None):
        raise Refused(f"event {found.seq} was logged with one of the secrets in it; simulate that run without them")


def search(
    topology: Topology,
    reach: Reach,
    seeds: Sequence[int],
    *,
    faults: bool,
    deps: object,
    secrets: GivenSecrets = (),
    progress: Callable[[], None] = lambda: None,
) -> Report:
    result = reach.result
    if reach.entities and topology.name != reach.started.topology:
        raise Refused(f"the run has reached the entities of {reach.started.topology!r}, not of {topology.name!r}")
    if found := broken_rule(reach, reach.logs):
        unsound = found._replace(what=f"the recorded log is not sound: {found.what}")
        raise Divergence(REFERENCE_SEED, unsound, reach.logs[found.session or result.session])
    scenario = Scenario(for_simulation(as_recorded(topology, reach.started)), reach, deps, secrets)
    _require_masked(checked_secrets(secrets), scenario.events(), reach.started)
    real = outcome_of(scenario, reach.logs, result, {})
    report = Report(result, entities=len(reach.entities), undelivered=len(reach.pending))
    recorded_events = list(scenario.events())

    def divergence(seed: int, found: Difference, outcome: Outcome) -> Divergence:
        return Divergence(seed, found, outcome.logs.get(found.session or result.session, []))

    def attempt(seed: int, *, instant: bool = False) -> Outcome:
        is_reference = seed == REFERENCE_SEED
        outcome = run_schedule(
            scenario, seed, faults=faults and not is_reference, in_order=is_reference, instant=instant
        )
        for log in outcome.logs.values():
            refuse_foreign_objects(log, recorded_events)
        if found := find_fault(reach, outcome, real, forced=is_reference):
            raise divergence(seed, found, outcome)
        return outcome

    def check_against(expected: Outcome, seed: int, outcome: Outcome) -> bool:
        """Raise `Divergence` if the two runs differ. Otherwise return whether they were compared in full."""
        # The recording does not hold what its steps and models were asked. Only a schedule in its order shows that.
        if expected is not real and reordered(real, expected) and not has_true_answers(reach, real, expected):
            return False
        in_full, found = judge(reach, expected, outcome)
        if found is None:
            return in_full
        if expected is not real:
            raise divergence(seed, found, outcome)
        if outcome.has_deadlines:  # A user's timeout may have expired in the recorded run, and no log shows that.
            return False
        raise divergence(seed, found._replace(what=f"against the recorded run, {found.what}"), outcome)

    with virtual_sleep(), portable_locks():
        reference = attempt(REFERENCE_SEED)
        # With an expired timeout in it, nothing could be compared in full.
        if reference.root.timing.timed_out_at or (reach.entities and differs_in_timing(real, reference)):
            reference = attempt(REFERENCE_SEED, instant=True)
        for seed in seeds:
            outcome = reference if seed == REFERENCE_SEED else attempt(seed)
            compared, own = check_against(reference, seed, outcome), outcome.root.result
            if result.status in SETTLED and not (compared and own and own.status == result.status):
                compared = check_against(real, seed, outcome) or compared
            report.schedules += 1
            report.compared += compared
            report.faults += outcome.faults
            report.log = outcome.root.log
            progress()
    # Compare with the recorded run last: a difference between two seeds is more useful, since both can be replayed.
    if result.status in SETTLED:
        check_against(real, REFERENCE_SEED, reference)
    return report
