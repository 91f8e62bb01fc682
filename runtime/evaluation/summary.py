"""An evaluation in words, for a terminal, a failing test and the head of the report."""

from collections.abc import Iterator, Sequence

from ...actors.ports.model import Usage
from ...topology.values import NULL, Json
from ..console.text import one_line, reused_line, usage_line
from .intervals import Interval
from .results import Case, Comparison, Evaluation, Trial
from .summing import counted

CASES_SHOWN = 10
VALUE_CHARACTERS = 100
ERROR_CHARACTERS = 300


def summary_of(evaluation: Evaluation) -> str:
    lines = [f"{label:<9} {text}" for label, text in figures(evaluation)]
    lines += _listed("Got worse", evaluation.worse)
    lines += _listed("Without a score", unscored(evaluation))
    notes = [f"warning: {each}" for each in evaluation.warnings] + [f"error: {each}" for each in evaluation.problems]
    return "\n".join(one_line(line, None) for line in [*lines, *[""] * bool(notes), *notes])


def figures(evaluation: Evaluation) -> Iterator[tuple[str, str]]:
    """Each line's label and text."""
    cases = counted(len(evaluation.cases), "case")
    cases = cases if evaluation.scored == len(evaluation.cases) else f"{evaluation.scored:,} of {cases}"
    cases += f", {evaluation.repeat:,} times each" * (evaluation.repeat > 1)
    yield "mean", f"{_estimate(evaluation.mean, evaluation.interval, '')} over {cases}"
    baseline = evaluation.baseline
    if baseline:
        yield from _comparison(baseline)
    before = f"; the baseline: {_cost(baseline.usage, baseline.reused)}" if baseline else ""
    yield "cost", _cost(evaluation.usage, evaluation.reused) + before


def unscored(evaluation: Evaluation) -> list[Case]:
    """The cases of which any trial has no score."""
    return [case for case in evaluation.cases if any(trial.score is None for trial in case.trials)]


def score_text(score: float | None) -> str:
    return "no score" if score is None else f"{score:.4g}"


def worst_first(case: Case) -> list[Trial]:
    """Those with no score first, and then from the lowest."""
    return sorted(case.trials, key=lambda trial: (trial.score is not None, trial.score or 0))


def _comparison(baseline: Comparison) -> Iterator[tuple[str, str]]:
    paired = f"{_estimate(baseline.mean, None, None)} in {baseline.session}, over {counted(baseline.paired, 'case')}"
    left_out = {"new": baseline.new, "removed": baseline.removed, "unscored in either": baseline.unscored}
    unmatched = ", ".join(f"{count:,} {what}" for what, count in left_out.items() if count)
    yield "baseline", f"{paired} in common" + f"; not compared: {unmatched}" * bool(unmatched)
    if baseline.paired:
        by_chance = baseline.interval and baseline.difference and baseline.interval[0] <= 0 <= baseline.interval[1]
        change = _estimate(baseline.difference, baseline.interval, "+") + ", which may be chance" * bool(by_chance)
        yield "change", f"{change}; {baseline.worse:,} worse, {baseline.better:,} better"


def _estimate(value: float | None, interval: Interval | None, sign: str | None) -> str:
    """With no `sign`, it has no interval to show. Three decimals, or three digits if all of the numbers are small."""
    if value is None:
        return "none"
    form = f"{sign or ''}{'.3g' if 0 < max(map(abs, (value, *(interval or ())))) < 0.01 else '.3f'}"
    if sign is None:
        return f"{value:{form}}"
    doubt = f"95% interval {interval[0]:{form}} to {interval[1]:{form}}" if interval else "no spread, so no interval"
    return f"{value:{form}} ({doubt})"


def _cost(usage: Usage, reused: int) -> str:
    return usage_line(usage) + f", {reused_line(reused)}" * bool(reused)


def _listed(title: str, cases: Sequence[Case]) -> Iterator[str]:
    if cases:
        yield from ("", f"{title}:")
    for case in cases[:CASES_SHOWN]:
        trial, before = worst_first(case)[0], case.baseline
        scores = f" ({score_text(before.score)} -> {score_text(case.score)})" if before else ""
        yield f"  case {case.number:,}{scores}: {_value(case.input_json)}"
        if case.expected_json != NULL:
            yield f"    expected  {_value(case.expected_json)}"
        if before and (best := worst_first(before)[-1]).status != "failed":
            yield f"    was       {_value(best.output_json)}"
        if trial.status in ("scored", "scorer_failed"):
            yield f"    output    {_value(trial.output_json)}"
        if why := trial.error or trial.reason:
            yield f"    {'error' if trial.error else 'reason':<9} {one_line(why, ERROR_CHARACTERS)}"
    if len(cases) > CASES_SHOWN:
        yield f"  and {len(cases) - CASES_SHOWN:,} more"


def _value(value: Json) -> str:
    return shortened(bytes(value).decode(), VALUE_CHARACTERS, " ... ")


def shortened(text: str, most: int, gap: str) -> str:
    """The middle is left out, since an answer is often at the end."""
    return text if len(text) <= most + len(gap) else f"{text[: most // 2]}{gap}{text[-most // 2 :]}"
