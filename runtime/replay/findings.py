"""What a replay finds, and how it is reported."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from ...actors.ports.store import Status

MAX_SHOWN = 20


class Finding(Struct, frozen=True, kw_only=True):
    """A run's first departure, or else why it could not be checked. `number` counts the session's runs, from 1."""

    kind: Literal["departure", "unchecked"]
    session: str
    run: str | None
    number: int | None
    status: Status
    branch: str
    message: str
    traceback: str | None = None

    def __str__(self) -> str:
        verdict = "departs" if self.kind == "departure" else "could not be checked"
        place = f" at {self.branch}" if self.branch else ""
        details = f"{self.message}\n{self.traceback or ''}".rstrip().splitlines()
        run = f"run {self.number}" if self.number else "its last run"
        return "\n  ".join([f"{self.session}: {run} ({self.status}) {verdict}{place}", *details])


@dataclass
class Replayed:
    """What a replay covered. Of its `runs`, each has at most one of the `findings`."""

    runs: int = 0
    findings: list[Finding] = field(default_factory=list)
    passed_over: Counter[str] = field(default_factory=Counter)
    """By the name of their topology, the runs that were not replayed because they belong to another."""
    unused_branches: int = 0
    """Branches of finished runs that were not replayed, since they had no part in the result."""

    def __str__(self) -> str:
        kinds = Counter(finding.kind for finding in self.findings)
        counts = f"runs replayed: {self.runs:,}, departed: {kinds['departure']:,}"
        lines = [counts + (f", could not be checked: {kinds['unchecked']:,}" if kinds["unchecked"] else "")]
        if self.passed_over:
            names = ", ".join(f"{name} ({count:,})" for name, count in sorted(self.passed_over.items()))
            lines.append(f"runs of other topologies, passed over: {names}")
        if self.unused_branches:
            lines.append(f"branches that had no part in a result, not replayed: {self.unused_branches:,}")
        return "\n".join(lines)


class Departure(AssertionError):
    """The code departs from a record, or a record could not be checked. `session` and `branch` are the first's."""

    def __init__(self, replayed: Replayed) -> None:
        self.findings = findings = replayed.findings
        self.session, self.branch = findings[0].session, findings[0].branch
        more = [f"and {len(findings) - MAX_SHOWN:,} more"] if len(findings) > MAX_SHOWN else []
        super().__init__("\n".join([*map(str, findings[:MAX_SHOWN]), *more, str(replayed)]))
