"""Compares two schedules across their sessions.

Messages from concurrent senders may reach an entity in any order, and its answers may rightly vary with that. So:

- If each entity got its messages in the same order, each run is compared with its counterpart in full.
- Otherwise only the end is compared: the run's status, output and state, each entity's state, and the tells that
  failed. A difference there is a race.
- The end cannot be judged if another order led to a request for which the recording has no answer, or only the answer
  to another input. Nor can it after another timing decision. The schedules are then compared in part.
"""

from collections import Counter
from collections.abc import Iterator

from ....actors.log.addresses import Address
from ....actors.log.events import EntityAsked, EntityTold, RunStarted, StepFinished
from ....topology.values import NULL, record, same
from ..reach import Reach
from .outcome import Outcome, RunOutcome
from .runs import Difference, compare, compare_in_part, contrast, differences_in_results, input_difference


def judge(reach: Reach, expected: Outcome, got: Outcome) -> tuple[bool, Difference | None]:
    """Whether the schedules were compared in full, and their first difference."""
    if not (expected.handlers or got.handlers):
        return compare(expected.root, got.root)
    if expected.hang or got.hang or differs_in_timing(expected, got):
        return False, compare_in_part(expected.root, got.root, distrust_answers=True)
    if (entity := reordered(expected, got)) is None:
        return True, _in_each_run(expected, got) or _in_the_end(expected, got)
    if not has_true_answers(reach, expected, got):
        return False, compare_in_part(expected.root, got.root, distrust_answers=True)
    if (found := _in_the_end(expected, got)) is None:
        return True, None
    entity = (found.session and reordered(expected, got, found.session)) or entity
    return True, found._replace(what=f"{found.what}\n{_describe_order(entity, expected, got)}")


def differs_in_timing(expected: Outcome, got: Outcome) -> bool:
    theirs = expected.runs
    pairs = ((run.timing, theirs[id].timing) for id, run in got.runs.items() if id in theirs)
    return any(a.sources(b) or b.sources(a) for a, b in pairs)


def reordered(expected: Outcome, got: Outcome, only: str | None = None, *, is_cut_short: bool = False) -> str | None:
    """The session of an entity that handled the messages which both schedules sent in another order, or not all."""
    starts = (*_starts(expected), *_starts(got))
    common = (_sent(expected) & _sent(got)) | {each.message.id for each in starts if each.message and each.message.cron}
    ours, theirs = (_orders(each, common) for each in (expected, got))
    if is_cut_short:
        ours = {session: order[: len(theirs[session])] for session, order in ours.items() if session in theirs}
    return next(
        (each for each in {**theirs, **ours} if only in (None, each) and ours.get(each) != theirs.get(each)), None
    )


def has_true_answers(reach: Reach, expected: Outcome, got: Outcome) -> bool:
    """Whether the recorded answers that `got` was given are the answers to what it asked."""
    if not reach.is_alone and (got.logs.keys() | expected.logs.keys()) - reach.logs.keys():
        return False  # The real store may have a state for that entity.
    theirs = expected.runs
    for id, run in got.runs.items():
        silent = {(e.branch, e.ordinal) for e in run.log if isinstance(e, StepFinished) and _says_nothing(e)}
        for key, call in run.calls.items():
            before = theirs[id].calls.get(key) if id in theirs else None
            is_step = key[1].startswith("step ")
            if not (is_step and (key[0], key[2]) in silent) and (
                before is None or input_difference(key[2], before.input, call.input)
            ):
                return False
    return not any(run.has_stale_answers for each in (expected, got) for run in each.runs.values())


def _says_nothing(step: StepFinished) -> bool:
    return step.error is None and same(step.output_json, NULL)


def _sent(outcome: Outcome) -> set[str]:
    return {e.id for log in outcome.logs.values() for e in log if isinstance(e, EntityTold | EntityAsked)}


def _starts(outcome: Outcome) -> Iterator[RunStarted]:
    return (started for run in outcome.handlers.values() if isinstance(started := run.log[0], RunStarted))


def _orders(outcome: Outcome, common: set[str]) -> dict[str, list[str]]:
    orders: dict[str, list[str]] = {}
    for (id, run), started in zip(outcome.handlers.items(), _starts(outcome), strict=True):
        if started.message and started.message.id in common:
            orders.setdefault(run.session, []).append(id)
    return orders


def _in_each_run(expected: Outcome, got: Outcome) -> Difference | None:
    """The first in time, since a difference spreads from a sender to its receiver, and from an answer to its asker."""
    theirs, found = expected.runs, []
    for id, run in got.runs.items():
        if id in theirs and (difference := compare(theirs[id], run)[1]):
            found.append(difference._replace(session=run.session if id else None))
    return min(found, key=lambda each: each.event.time if each.event else 0, default=None)


def _in_the_end(expected: Outcome, got: Outcome) -> Difference | None:
    for session in {**got.states, **expected.states}:
        a, b = (record(each.states.get(session, {})) for each in (expected, got))
        if not same(a, b):
            return Difference(f"the state of {Address.of(session)} differs: {contrast(a, b)}", "", session=session)
    assert expected.root.result is not None
    assert got.root.result is not None
    for what, branch in differences_in_results(expected.root.result, got.root.result):
        return Difference(what, branch)
    ours, theirs = _failed_tells(expected), _failed_tells(got)
    for session in (ours - theirs) + (theirs - ours):
        what = f"{theirs[session]} of the tells to {Address.of(session)} fail or wait, not {ours[session]}"
        return Difference(what, "", session=session)
    return None


def _failed_tells(outcome: Outcome) -> Counter[str]:
    pairs = zip(outcome.handlers.values(), _starts(outcome), strict=True)
    tells = (run for run, started in pairs if started.message and not started.message.reply_to)
    return Counter(run.session for run in tells if run.result and run.result.status != "completed")


def _describe_order(session: str, expected: Outcome, got: Outcome) -> str:
    ours, theirs = ([run for run in each.handlers.values() if run.session == session] for each in (expected, got))
    place = 0
    while place < min(len(ours), len(theirs)) and ours[place].log[0].run == theirs[place].log[0].run:
        place += 1
    a, b = _describe(expected, ours[place : place + 1]), _describe(got, theirs[place : place + 1])
    return f"it depends on the order of messages: message {place + 1} of {Address.of(session)} is {b}, instead of {a}"


def _describe(outcome: Outcome, runs: list[RunOutcome]) -> str:
    if not runs or not isinstance(started := runs[0].log[0], RunStarted) or not (message := started.message):
        return "none"
    sends = (e for e in outcome.logs.get(str(message.sender), ()) if isinstance(e, EntityTold | EntityAsked))
    branch = next((event.branch for event in sends if event.id == message.id), "a cron line")
    return f"{bytes(started.input_json).decode():.100} from {Address.of(str(message.sender)) or branch}"
