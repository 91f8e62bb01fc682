"""Finds the faults of a schedule that need no comparison: a broken rule, a hang, or a request that was not recorded."""

from collections.abc import Mapping

from ....actors.log.addresses import Address
from ....actors.log.events import AgentFinished, Event
from ....topology.specs import traits_of
from ..invariants.log import check_log
from ..invariants.messages import OUT_OF_ORDER, check_messages
from ..reach import SETTLED, Reach
from .outcome import Outcome, RunOutcome
from .runs import Difference
from .schedules import differs_in_timing, reordered


def broken_rule(
    reach: Reach, logs: Mapping[str, list[Event]], *, delivered: bool = False, forced: bool = False
) -> Difference | None:
    """`logs` follow on those that `reach` has as `before`. A `forced` order may swap the messages of two branches."""
    whole = {session: [*reach.before.get(session, ()), *logs.get(session, ())] for session in {**reach.before, **logs}}
    broken = {session: violations for session, log in whole.items() if (violations := check_log(log))}
    if not broken and len(whole) > 1:
        # What came before may refer to runs that the schedule does not have.
        for session, violations in check_messages(whole, delivered=delivered).items():
            own = [each for each in violations if each.seq > len(reach.before.get(session, ()))]
            if own := [each for each in own if not (forced and each.rule == OUT_OF_ORDER)]:
                broken[session] = own
    for session, (first, *_) in broken.items():
        event = next(event for event in whole[session] if event.seq == first.seq)
        return Difference(first.rule, event.branch, event, session=session if Address.of(session) else None)
    return None


def find_fault(reach: Reach, outcome: Outcome, real: Outcome, *, forced: bool) -> Difference | None:
    runs = outcome.runs.values()
    for run in runs:
        if run.violations:
            return _at(run, *run.violations[0])
    is_over = not (outcome.hang or reach.pending) and all(run.log[-1].kind == "run_finished" for run in runs)
    if found := broken_rule(reach, outcome.logs, delivered=is_over, forced=forced):
        return found._replace(what=f"the log breaks a rule: {found.what}")
    if outcome.hang is None:
        return None
    if (asking := next((run for run in runs if run.unanswered), None)) is None:
        run = next((run for run in reversed(runs) if not run.log or run.log[-1].kind != "run_finished"), outcome.root)
        ended = {event.branch for event in run.log if event.kind in ("agent_finished", "tool_returned")}
        begun = [event.branch for event in run.log if event.branch and event.branch not in ended]
        return _at(run, begun[-1] if begun else "", f"the run hangs: {outcome.hang}")
    if reach.result.status not in SETTLED:
        return None  # The recorded run was stopped early, so its later answers are missing.
    if outcome.has_deadlines or differs_in_timing(real, outcome) or reordered(real, outcome, is_cut_short=True):
        return None  # Timing took the schedule off the recorded path, where the recording has no answers.
    if any(_waits_for_limiter(run) or _waits_for_slot(run, real.runs.get(id)) for id, run in outcome.runs.items()):
        return None
    branch, what = asking.unanswered[0]
    return _at(asking, branch, f"it asks for {what}, which the recorded run never did")


def _at(run: RunOutcome, branch: str, what: str) -> Difference:
    event = next((event for event in reversed(run.log) if event.branch == branch), None)
    return Difference(what, branch, event, session=run.session if Address.of(run.session) else None)


def _waits_for_limiter(outcome: RunOutcome) -> bool:
    """Whether an llm agent is waiting for the limiter. An unanswerable request never frees its slot there."""
    kinds = _open_branches(outcome)
    busy = {path.rpartition("/")[0] for path in kinds} | {branch for branch, _ in outcome.unanswered}
    return any(traits_of(kind).converses and path not in busy for path, kind in kinds.items())


def _waits_for_slot(outcome: RunOutcome, real: RunOutcome | None) -> bool:
    """Whether a map's item may be waiting for the slot of one that the recorded run cut short or never began.

    An item gives up its slot while it waits. The one that takes it keeps it for ever, if its answers are missing.
    """
    kinds, log = _open_branches(outcome), real.log if real else ()
    ended = {event.branch for event in log if isinstance(event, AgentFinished) and event.status != "cancelled"}
    maps = {path: parent for path in kinds if traits_of(kinds.get(parent := path.rpartition("/")[0], "tool")).per_item}
    stuck = {item for item in maps if any(f"{branch}/".startswith(f"{item}/") for branch, _ in outcome.unanswered)}
    waiting = (maps.keys() - stuck) | (ended - outcome.timing.starts.keys())
    return not {maps[item] for item in stuck - ended}.isdisjoint(item.rpartition("/")[0] for item in waiting)


def _open_branches(outcome: RunOutcome) -> dict[str, str]:
    """The kind of each, by its path."""
    kinds: dict[str, str] = {}
    for event in outcome.log:
        if event.kind in ("agent_started", "tool_called", "approval_requested"):
            kinds[event.branch] = getattr(event, "type", "tool")
        elif event.kind in ("agent_finished", "tool_returned"):
            kinds.pop(event.branch, None)
    return kinds
