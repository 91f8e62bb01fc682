"""What an evaluation found. All of it is derived from logs."""

from typing import Literal, TypeAlias

from msgspec import field

from ...actors.message import Readable, decoded
from ...actors.ports.model import Usage
from ...topology.values import NULL, Json
from .intervals import Interval

Status: TypeAlias = Literal["scored", "failed", "scorer_failed", "unreadable"]
Change: TypeAlias = Literal["worse", "better", "same", "unscored", "new"]


class Trial(Readable, frozen=True, kw_only=True, gc=False):
    """One run of one case. Only with `failed_score` does one that has `failed` have a score."""

    status: Status
    branch: str
    output_json: Json = field(name="output", default=NULL)
    score: float | None = None
    reason: str | None = None
    error: str | None = None
    output = decoded("output_json")


class Case(Readable, frozen=True, kw_only=True, gc=False):
    """`number` is its place among the cases, from 1. `score` is the mean of those of its trials that have one."""

    number: int
    input_json: Json = field(name="input")
    expected_json: Json = field(name="expected")
    score: float | None
    trials: tuple[Trial, ...]
    change: Change | None = None
    """Against the baseline. It is `unscored` if either side has no score, and `new` if the baseline lacks the case."""
    baseline: "Case | None" = None
    input = decoded("input_json")
    expected = decoded("expected_json")


class Comparison(Readable, frozen=True, kw_only=True):
    """The figures are over the `paired` cases, which have a score in both evaluations."""

    session: str
    paired: int
    mean: float | None
    """The baseline's."""
    difference: float | None
    interval: Interval | None
    worse: int
    better: int
    unscored: int
    new: int
    removed: int
    usage: Usage
    reused: int


class Evaluation(Readable, frozen=True, kw_only=True):
    """`mean` is over the `scored` cases, each of which counts once. It has `passed` if there are no `problems`."""

    session: str
    topology: str
    scorer: str | None
    repeat: int
    passed: bool
    mean: float | None
    interval: Interval | None
    scored: int
    problems: tuple[str, ...]
    warnings: tuple[str, ...]
    usage: Usage
    reused: int
    baseline: Comparison | None
    cases: tuple[Case, ...]

    def __repr__(self) -> str:
        return f"<tellask Evaluation {self.session!r}: mean {self.mean} over {self.scored} of {len(self.cases)} cases>"

    @property
    def worse(self) -> list[Case]:
        """The cases whose score is below the baseline's, the largest fall first."""
        return sorted((case for case in self.cases if case.change == "worse"), key=rise)


def rise(case: Case) -> float:
    before = case.baseline.score if case.baseline else None
    return 0 if case.score is None or before is None else case.score - before
