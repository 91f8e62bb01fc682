"""`tellask diff`: prints a comparison, for people with a few branches of each kind, or as JSON with all."""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import click
from msgspec import UNSET

from ....actors.errors import Refused
from ....actors.ports.model import Usage
from ...diff.comparison import BranchDifferences, Comparison, Difference, compared
from ...diff.summary import BRANCH_INDEX
from ...diff.texts import diff_lines
from ..terminal import has_colour
from ..text import json_line, one_line, reused_line, usage_line
from .log import Selection
from .sessions import open_existing

BRANCHES_SHOWN = 3
MAX_KINDS = 50
"""How many kinds of branch are shown. A kind is a path without its indexes."""
MAX_FIELDS = 10

_COLOURS = {"-": "red", "+": "green", "~": "yellow"}


def print_diff(store: str | None, a: str, b: str, selection: Selection, limit: int, *, as_json: bool) -> bool:
    """True if the sessions differ in the selected branches."""
    out, differs = sys.stdout, False

    def selected(comparison: Comparison) -> Iterator[BranchDifferences]:
        nonlocal differs
        for each in comparison:
            if selection.has_branch(each.branch):
                differs = True
                yield each

    try:
        with open_existing(store) as system, compared(system, a, b) as comparison:
            if selection.has_branches and not any(map(selection.has_branch, comparison.paths())):
                raise Refused("no branch matches; a branch is a whole path, such as 'main/review[3]' or '*/review[*]'")
            found = selected(comparison)
            for line in _as_json(found) if as_json else _Display(comparison, limit, has_colour(out)).lines(found):
                out.write(f"{line}\n")
            out.flush()
    except BrokenPipeError:
        raise
    except OSError as error:  # Other commands exit with 1 for this, which here would say that the sessions differ.
        raise Refused(str(error)) from None
    return differs


def _as_json(found: Iterable[BranchDifferences]) -> Iterator[str]:
    for each in found:
        for difference in each.differences:
            values = {side: value for side, value in zip("ab", difference.read(), strict=True) if value is not UNSET}
            yield json_line({"run": each.run, "branch": each.branch, "field": difference.field, **values})


class _Display:
    def __init__(self, comparison: Comparison, limit: int, colour: bool) -> None:
        self._comparison = comparison
        self._limit = limit
        self._colour = colour
        self._has_runs = any(summary.runs > 1 for summary in comparison.summaries)
        self._shown: dict[tuple[bytes | None, bytes | None], str] = {}
        """Where each long difference was shown, so that an edited instruction is shown once."""

    def lines(self, found: Iterable[BranchDifferences]) -> Iterator[str]:
        comparison, shown, hidden, count = self._comparison, Counter[str](), Counter[str](), 0
        fields: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for sign, session in zip(("---", "+++"), comparison.sessions, strict=True):
            yield self._paint(f"{sign} {one_line(session, None)}", _COLOURS[sign[0]])
        for each in found:
            count += bool(each.branch)
            kind = BRANCH_INDEX.sub("*", each.branch) or ("the state" if each.run is None else "the run")
            if each.run is None or (shown[kind] < self._limit and (kind in shown or len(shown) < MAX_KINDS)):
                shown[kind] += 1
                yield from self._branch(each)
            else:
                kind = kind if kind in shown else "other branches"
                hidden[kind] += 1
                names = {re.sub(r" \(\d+\)$", "", difference.field) for difference in each.differences}
                fields[kind].update(names if each.only_in is None else [self._only_in(each.only_in)])
        yield from [""] * bool(hidden)
        for kind, more in hidden.items():
            most = sorted(fields[kind].items(), key=lambda pair: (-pair[1], pair[0]))[:MAX_FIELDS]
            yield one_line(f"{more:,} more of {kind}: {', '.join(f'{name} {n:,}' for name, n in most)}", None)
        yield ""
        for sign, summary in zip("-+", comparison.summaries, strict=True):
            if summary.usage.total_tokens or summary.reused:
                reused = f", {reused_line(summary.reused)}" if summary.reused else ""
                yield f"{sign} in all {usage_line(summary.usage)}{reused}"
        verdict = f"{count:,} of {comparison.branches:,} branches differ{'s' * (count == 1)}"
        yield (verdict if count or shown else "no differences") + "; --limit shows more, and --json all" * bool(hidden)

    def _branch(self, each: BranchDifferences) -> Iterator[str]:
        run = f"run {each.run}" if self._has_runs else ""
        title = "the final state" if each.run is None else f"{run} {each.branch}".strip() or "the run"
        title = one_line(title, None)
        yield ""
        yield self._paint(title if each.only_in is None else f"{title}: {self._only_in(each.only_in)}", None)
        differences = each.differences
        if each.only_in is not None:
            differences = [d for d in differences if d.field in ("input", "arguments", "prompt", "error", "output")]
        for difference in differences[:MAX_FIELDS]:
            yield from self._field(title, difference)
        if len(differences) > MAX_FIELDS:
            yield f"  and {len(differences) - MAX_FIELDS:,} more, which --json lists"

    def _field(self, title: str, difference: Difference) -> Iterator[str]:
        name = one_line(difference.field, None)
        if earlier := self._shown.get(difference.digests):
            yield f"  {name}: as {earlier}"
            return
        a, b = difference.read()
        if isinstance(a, Usage) and isinstance(b, Usage):
            yield f"  {name}: {usage_line(a)} -> {usage_line(b)}"
            return
        if name == "output" and (a, b) in ((UNSET, None), (None, UNSET)):  # As of an agent that only runs others.
            return
        lines = diff_lines(a, b)
        if len(lines) > 2 or name == "instruction" or lines[0][0] == "~":
            self._shown[difference.digests] = f"the {name} of {title}"
        yield f"  {name}"
        for sign, text in lines:
            line = f"    {sign} {one_line(text, None)}"
            yield self._paint(line, _COLOURS[sign]) if sign in _COLOURS else line

    def _only_in(self, side: int) -> str:
        return f"only in {one_line(self._comparison.sessions[side], None)}"

    def _paint(self, text: str, colour: str | None) -> str:
        return click.style(text, fg=colour, bold=colour is None) if self._colour else text
