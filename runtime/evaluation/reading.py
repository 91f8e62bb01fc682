"""Reads a completed evaluation's trials from its log, and groups them by case. These functions block."""

import hashlib
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import msgspec
from msgspec import UNSET, Struct, UnsetType

from ...actors.errors import Refused, UnknownSession
from ...actors.log.events import AgentFinished, ItemFinished, RunStarted
from ...actors.log.result import Result
from ...actors.session.reading import PAGE
from ...topology.values import NULL, Json, decode
from ..batches.results import results_of
from ..reading import read_page
from ..system import System
from .plan import Plan
from .results import Trial
from .scorers import canonical
from .wrapping import SAVED_AS


class RecordedCase(NamedTuple):
    number: int
    input: Json
    expected: Json
    trials: list[Trial]


class Recorded(NamedTuple):
    run: Result
    topology: str
    plan: Plan
    cases: dict[bytes | int, RecordedCase]
    """By a digest of the input and `expected`. One that could not be read is under its number, and matches none."""


class _Item(Struct):
    input: Json
    repeat: int
    expected: Json | UnsetType = UNSET


class _Scored(Struct):
    output: Json
    score: float | None = None
    reason: str | None = None


def last_run(system: System, session: str) -> tuple[Result, RunStarted, Plan]:
    """The session's last run, which must be an evaluation."""
    if system.info(session).get() is None:
        raise UnknownSession(f"there is no session {session!r}; `tellask sessions` lists them")
    run = system.status(session).get()
    started = read_page(system, session, run.first_seq - 1, 1).get()[0] if run.run else None
    if not isinstance(started, RunStarted) or (plan := Plan.of(started)) is None:
        raise Refused(f"the last run of the session {session!r} is not an evaluation")
    return run, started, plan


def read_evaluation(system: System, session: str) -> Recorded:
    run, started, plan = last_run(system, session)
    if run.status != "completed":
        raise Refused(f"the evaluation {session!r} is {run.status}, so it does not have all of its scores")
    outputs = cache(partial(_outputs_before_scoring, system, run))
    cases: dict[bytes | int, RecordedCase] = {}
    number = 0
    for result in results_of(system, run):
        trial = _trial_of(result, outputs)
        if trial.status == "unreadable":
            number += 1
            cases[number] = RecordedCase(number, result.input_json, NULL, [trial])
            continue
        item = msgspec.json.decode(result.input_json, type=_Item)
        number += item.repeat == 1
        if (case := cases.get(key := _key_of(item))) is None:
            expected = NULL if item.expected is UNSET else item.expected.copy()
            case = cases[key] = RecordedCase(number, item.input.copy(), expected, [])
        case.trials.append(trial)
    return Recorded(run, started.topology, plan, cases)


def _key_of(item: _Item) -> bytes:
    content = [canonical(decode(each)) for each in (item.input, item.expected) if each is not UNSET]
    return hashlib.blake2b(ascii(content).encode(), digest_size=16).digest()


def _trial_of(result: ItemFinished, outputs: Callable[[], dict[str, Json]]) -> Trial:
    branch, error = result.child, result.error
    if error is None:
        scored = msgspec.json.decode(result.output_json, type=_Scored)
        output = scored.output.copy()
        return Trial(status="scored", branch=branch, output_json=output, score=scored.score, reason=scored.reason)
    if not branch:
        return Trial(status="unreadable", branch=branch, error=error.message)
    if branch in outputs():
        return Trial(status="scorer_failed", branch=branch, output_json=outputs()[branch], error=error.cause)
    return Trial(status="failed", branch=branch, error=error.cause)


def _outputs_before_scoring(system: System, run: Result) -> dict[str, Json]:
    """By the item's branch, the root's output in the items that failed only afterwards."""
    saved: dict[str, tuple[str, Json]] = {}
    after = run.first_seq
    while after < run.seq and (page := read_page(system, run.session, after, min(PAGE, run.seq - after)).get()):
        after = page[-1].seq
        for event in page:
            if type(event) is ItemFinished and not event.error:
                saved.pop(event.child, None)
            elif type(event) is AgentFinished:
                item = event.branch.rpartition("/")[0]
                if event.saved_as == SAVED_AS:
                    saved[item] = event.branch, msgspec.json.decode(event.output_json, type=_Scored).output.copy()
                elif item in saved and saved[item][0] == event.branch:  # A retry ran the root again, and it failed.
                    del saved[item]
    return {item: output for item, (_, output) in saved.items()}
