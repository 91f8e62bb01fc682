"""What came of one schedule, or of the recorded run: in the run's own session, and in those of its entities."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from ....actors.log.events import Event, RunFinished, RunStarted
from ....actors.log.folds.history import History
from ....actors.log.result import Result
from ....actors.log.state import first_state
from ....topology.values import Json
from ..recording import Scenario
from ..stubs import StubCalls, Stubs
from .timing import Timing


class RunOutcome(NamedTuple):
    """`result` is None only if the schedule hung."""

    session: str
    log: list[Event]
    result: Result | None
    timing: Timing
    calls: StubCalls
    unanswered: tuple[tuple[str, str], ...] = ()
    violations: tuple[tuple[str, str], ...] = ()
    has_stale_answers: bool = False


class Outcome(NamedTuple):
    root: RunOutcome
    handlers: dict[str, RunOutcome]
    """The entities' runs by their ids, each entity's in their order."""
    logs: Mapping[str, list[Event]]
    states: dict[str, dict[str, Json]]
    """By session, each entity's state in the end, without the keys that have their defaults."""
    faults: Counter[str]
    hang: str | None = None
    has_deadlines: bool = False

    @property
    def runs(self) -> dict[str, RunOutcome]:
        return {"": self.root, **self.handlers}


def outcome_of(
    scenario: Scenario,
    logs: Mapping[str, list[Event]],
    result: Result | None,
    stubs: Mapping[str, Stubs],
    timed_out_at: int | None = None,
    raced: frozenset[tuple[str, int]] = frozenset(),
) -> Outcome:
    """`logs` follow on the events that the scenario starts from, and `stubs` are by run."""

    def of_run(session: str, id: str, log: list[Event], result: Result | None, timed_out_at: int | None) -> RunOutcome:
        log = [event for event in log if event.run]
        run = RunOutcome(session, log, result, Timing(log, timed_out_at, raced), {})
        if (own := stubs.get(id)) is None:
            return run
        return run._replace(
            calls=own.calls,
            unanswered=tuple(own.unanswered.items()),
            violations=tuple(own.violations),
            has_stale_answers=own.has_stale_answers,
        )

    reach, defaults = scenario.reach, first_state({}, scenario.topology.state, {})
    session, handlers, states = reach.result.session, {}, {}
    root = of_run(session, str(reach.result.run), logs[session], result, timed_out_at)
    for entity in dict.fromkeys(each for each in (*reach.logs, *logs) if each != session):
        history, log, first = History(), logs.get(entity, []), 0
        for event in reach.before.get(entity, ()):
            history.apply(event, 0)
        for n, event in enumerate(log):
            history.apply(event, 0)
            first = n if isinstance(event, RunStarted) else first
            if isinstance(event, RunFinished) or (n == len(log) - 1 and not history.summary):
                id = str(history.last_run)
                handlers[id] = of_run(entity, id, log[first : n + 1], history.result(entity), None)
        states[entity] = {key: value for key, value in history.next_state().items() if defaults.get(key) != value}
    return Outcome(root, handlers, logs, states, Counter())
