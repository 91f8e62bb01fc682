"""Sums recorded trials up into an `Evaluation`. Pure."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from math import isclose
from statistics import fmean

from msgspec.structs import replace

from . import intervals
from .plan import Plan
from .reading import Recorded, RecordedCase
from .results import Case, Change, Comparison, Evaluation, Trial, rise

_CAUSES = {"failed": "failed", "scorer_failed": "could not be scored", "unreadable": "could not be read"}


def summed_up(recorded: Recorded, plan: Plan, baseline: Recorded | None, warnings: Sequence[str] = ()) -> Evaluation:
    """The plan's `failed_score` applies to the baseline too, so that both sides are counted alike."""
    cases = [_case(each, plan) for each in recorded.cases.values()]
    if baseline:
        earlier = (baseline.cases.get(key) if isinstance(key, bytes) else None for key in recorded.cases)
        cases = [_against(case, before and _case(before, plan)) for case, before in zip(cases, earlier, strict=True)]
    scores = [case.score for case in cases if case.score is not None]
    mean, interval = None, None
    if scores:
        mean, interval = fmean(scores), (intervals.of_pass_rate if _pass_or_fail(cases) else intervals.of_mean)(scores)
    comparison = baseline and _comparison(cases, baseline)
    problems = tuple(_problems(cases, mean, plan, comparison))
    return Evaluation(
        session=recorded.run.session,
        topology=recorded.topology,
        scorer=plan.scorer,
        repeat=plan.repeat,
        passed=not problems,
        mean=mean,
        interval=interval,
        scored=len(scores),
        problems=problems,
        warnings=(*warnings, *_warnings(cases, plan, baseline)),
        usage=recorded.run.usage,
        reused=recorded.run.reused,
        baseline=comparison,
        cases=tuple(cases),
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _case(recorded: RecordedCase, plan: Plan) -> Case:
    number, input, expected, trials = recorded
    trials = [replace(each, score=plan.failed_score) if each.status == "failed" else each for each in trials]
    scores = [each.score for each in trials if each.score is not None]
    score = fmean(scores) if scores else None
    return Case(number=number, input_json=input, expected_json=expected, score=score, trials=tuple(trials))


def _against(case: Case, before: Case | None) -> Case:
    change: Change
    if before is None:
        change = "new"
    elif case.score is None or before.score is None:
        change = "unscored"
    else:
        change = "worse" if _is_below(case.score, before.score) else "same"
        change = "better" if _is_below(before.score, case.score) else change
    return replace(case, change=change, baseline=before)


def _is_below(score: float, other: float) -> bool:
    """A mean's rounding does not count: that of 0.1 and 0.7 is not below 0.4."""
    return score < other and not isclose(score, other, rel_tol=1e-12)


def _trials(cases: Iterable[Case]) -> Iterator[Trial]:
    return (trial for case in cases for trial in case.trials)


def _pass_or_fail(cases: Iterable[Case]) -> bool:
    return all(trial.score in (None, 0, 1) for trial in _trials(cases))


def _comparison(cases: Sequence[Case], baseline: Recorded) -> Comparison:
    changes = Counter(case.change for case in cases)
    paired = [case for case in cases if case.change not in ("new", "unscored")]
    before = [case.baseline for case in paired if case.baseline]
    rises = [0 if case.change == "same" else rise(case) for case in paired]
    interval_of = intervals.of_pass_rate_change if _pass_or_fail([*paired, *before]) else intervals.of_mean
    return Comparison(
        session=baseline.run.session,
        paired=len(paired),
        mean=fmean(case.score or 0 for case in before) if paired else None,
        difference=fmean(rises) if paired else None,
        interval=interval_of(rises) if paired else None,
        worse=changes["worse"],
        better=changes["better"],
        unscored=changes["unscored"],
        new=changes["new"],
        removed=len(baseline.cases) - (len(cases) - changes["new"]),
        usage=baseline.run.usage,
        reused=baseline.run.reused,
    )


def _problems(cases: Sequence[Case], mean: float | None, plan: Plan, comparison: Comparison | None) -> Iterator[str]:
    if not cases:
        yield "there are no cases"
    for status, count in Counter(trial.status for trial in _trials(cases) if trial.score is None).items():
        what = counted(count, "trial" if plan.repeat > 1 and status != "unreadable" else "case")
        yield f"{what} {_CAUSES[status]}, and the mean leaves {'it' if count == 1 else 'them'} out"
    if comparison and mean is not None and not comparison.paired:
        yield "no case has a score both here and in the baseline"
    if mean is not None and plan.min_score is not None and _is_below(mean, plan.min_score):
        yield f"the mean of {_rounded_below(mean, plan.min_score)} is below the least score of {plan.min_score:.15g}"


def _rounded_below(value: float, limit: float) -> str:
    """Four digits, or as many more as it takes to show that the value is below the limit."""
    return next(text for digits in range(4, 18) if float(text := f"{value:.{digits}g}") < limit)


def _warnings(cases: Sequence[Case], plan: Plan, baseline: Recorded | None) -> Iterator[str]:
    if plan.failed_score is not None and (failed := sum(trial.status == "failed" for trial in _trials(cases))):
        yield f"{counted(failed, 'trial' if plan.repeat > 1 else 'case')} failed, and got {plan.failed_score:g}"
    if doubled := sum(len(case.trials) > plan.repeat for case in cases):
        yield f"{counted(doubled, 'case')} came more than once; equal cases count as the repeats of one"
    if baseline and baseline.plan.scorer != plan.scorer:
        ours, theirs = (each.scorer or "equality" for each in (plan, baseline.plan))
        yield f"the baseline was scored by {theirs}, and this by {ours}, so their scores may not be comparable"
