"""An evaluation's report: one HTML file, which has no script and loads nothing."""

from collections import Counter
from functools import cache
from importlib import resources
from typing import NamedTuple

import jinja2

from ...topology.values import Json
from ..console.text import inert, output_text
from .results import Case, Evaluation, Trial, rise
from .summary import figures, score_text, shortened, unscored, worst_first

MAX_CASES = 100
"""In each section."""
MAX_TRIALS = 3
"""Distinct ones, on each side of a case."""
MAX_CHARACTERS = 2000


class _Section(NamedTuple):
    id: str
    title: str
    cases: list[Case]


def page_of(evaluation: Evaluation) -> bytes:
    sections = [section for section in _sections(evaluation) if section.cases]
    limits = {"MAX_CASES": MAX_CASES, "MAX_TRIALS": MAX_TRIALS}
    return _template().render(limits, evaluation=evaluation, figures=figures(evaluation), sections=sections).encode()


def _sections(evaluation: Evaluation) -> list[_Section]:
    """Each case is in the first section that it fits."""
    cases = evaluation.cases
    by_score = sorted(cases, key=lambda case: case.score or 0)
    sections = [
        _Section("worse", "Got worse", evaluation.worse),
        _Section("unscored", "Without a score", unscored(evaluation)),
        _Section("better", "Got better", sorted((c for c in cases if c.change == "better"), key=rise, reverse=True)),
        _Section("changed", "Other output", [case for case in by_score if _has_other_output(case)]),
        _Section("new", "Not in the baseline", [case for case in by_score if case.change == "new"]),
        _Section("rest", "Unchanged" if evaluation.baseline else "Cases, from the lowest score", by_score),
    ]
    seen: set[int] = set()
    for section in sections:
        section.cases[:] = [case for case in section.cases if case.number not in seen]
        seen.update(case.number for case in section.cases)
    return sections


def _has_other_output(case: Case) -> bool:
    def outputs(of: Case) -> set[tuple[str, bytes]]:
        return {(trial.status, bytes(trial.output_json)) for trial in of.trials}

    return case.baseline is not None and outputs(case) != outputs(case.baseline)


def _distinct(case: Case) -> list[tuple[Trial, int]]:
    """Each distinct result with its count. The lowest and the highest come first, so that a cut keeps both."""
    trials = worst_first(case)
    keys = [(trial.status, bytes(trial.output_json), trial.score, trial.error) for trial in trials]
    counts = Counter(keys)
    distinct = [(trial, counts[key]) for key, trial in dict(zip(keys, trials, strict=True)).items()]
    return distinct[:1] + distinct[:0:-1]


def _text(text: str) -> str:
    gap = f"\n[{len(text) - MAX_CHARACTERS:,} characters are left out]\n"
    return inert(shortened(text, MAX_CHARACTERS, gap))


def _value(value: Json) -> str:
    """A short text keeps its quotes if it has white space around it, or could be taken for another type."""
    text, data = output_text(value), bytes(value)
    is_unclear = len(text) < 80 and (text != text.strip() or not text[:1].isalpha())
    return _text(data.decode() if is_unclear and data.startswith(b'"') else text)


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(text=_text, value=_value, score=score_text, distinct=_distinct)
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(source)
