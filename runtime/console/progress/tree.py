"""Lays out a run's counts to fit a width and a height. Pure: a line is pieces of text, each with a style's name."""

from collections.abc import Iterator
from itertools import islice
from typing import TypeAlias

from ....actors.log.result import Wait
from ..text import duration, one_line, usage_line, wait_line
from .counts import ProgressCounts, Row

Piece: TypeAlias = tuple[str, str]
Line: TypeAlias = list[Piece]

MAX_WAITS = 3
MAX_INDENT = 6
NARROW = 100
"""Below this width, tokens and cost get a line of their own."""
BAR_WIDTHS = range(8, 31)
_STATUS_STYLES = {"running": "cyan", "waiting": "yellow", "completed": "", "failed": "red"}
_STATUS_STYLES |= {"denied": "yellow", "cancelled": "dim"}
ASCII = str.maketrans("█▒░├└│─✓✗●◆…", "#x.+`|-+x*?~")


def frame(counts: ProgressCounts, clock: float, width: int, height: int) -> list[Line]:
    """The totals, the tree and the waits. What matters least comes last in a line, where it can be cut off."""
    waits = [_wait_line(wait) for wait in islice(counts.projection.waits.values(), min(MAX_WAITS, height // 4))]
    rows = counts.rows()
    lines = [[(duration(clock) if clock >= 1 else f"{max(0, clock):.1f}s", "bold"), *_totals(counts, rows)]]
    if counts.projection.usage.total_tokens and width < NARROW and height > 6:
        lines.append([(lines[0].pop()[0].strip(), "dim")])
    room = height - len(lines) - len(waits)
    shown = _choose(rows, room)
    labels = [_shorten(label, max(10, width // 3)) for label in _labels(shown)]
    column = max(map(len, labels), default=0)
    for row, label in zip(shown, labels, strict=True):
        lines.append([_mark(row), (f" {label:<{column}}  ", ""), *_facts(row, clock, width - column - 4)])
    if len(shown) < min(len(rows), room):
        lines.append([(f"  and {len(rows) - len(shown):,} more", "dim")])
    return (lines + waits)[:height]


def summary(counts: ProgressCounts, clock: float) -> str:
    """One plain line: the totals, and the open map that has the most left to do."""
    rows = counts.rows()
    line = duration(clock) + "".join(text for text, _ in _totals(counts, rows))
    if row := max((row for row in rows if row.items_left), key=lambda r: r.items_left, default=None):
        line += f"; {row.name}: " + ", ".join(text for text, _ in _map_facts(row, clock))
    return line


def _choose(rows: list[Row], room: int) -> list[Row]:
    """If not all rows fit, prefer open ones, then failed ones, then the latest, each with its ancestors."""
    if len(rows) <= room:
        return rows
    room -= room > 2
    chosen: set[Row] = set()

    def rank(row: Row) -> tuple[bool, ...]:
        return row.items_left > 0, row.statuses["waiting"] > 0, row.open > 0, row.statuses["failed"] > 0

    ranked = sorted(rows, key=rank)
    while len(chosen) < room:
        chain, row = [], ranked.pop()
        while row.parent and row not in chosen:
            chain.append(row)
            row = row.parent
        chosen.update(chain[len(chosen) - room :])
    return [row for row in rows if row in chosen]


def _labels(rows: list[Row]) -> Iterator[str]:
    last = {row.parent: row for row in rows}
    guides: list[str] = []
    for row in rows:
        del guides[max(0, row.depth - 1) :]
        is_last = last[row.parent] is row
        yield "".join(guides[-MAX_INDENT:]) + (("└ " if is_last else "├ ") if row.depth else "") + one_line(row.name)
        guides += ["  " if is_last else "│ "] if row.depth else []


def _shorten(label: str, width: int) -> str:
    """Cuts the indentation first, and the name only if that is not enough."""
    name = label.lstrip("│├└ ")
    if len(label) <= width:
        return label
    return label[-width:] if len(name) <= width else name[: width - 1] + "…"


def _mark(row: Row) -> Piece:
    if row.open:
        return ("●", "cyan") if row.statuses["running"] else ("◆", "yellow")
    if row.statuses["completed"]:
        return "✓", "yellow" if row.statuses["failed"] else "green"
    return ("✗", "red") if row.statuses["failed"] else ("─", "dim")


def _totals(counts: ProgressCounts, rows: list[Row]) -> Line:
    # A map or a sequence only holds the agents that do the work, so it would count that work twice.
    leaves = [row for row in rows if row.traits.leaf]
    done, running, failed = (sum(row.statuses[each] for row in leaves) for each in ("completed", "running", "failed"))
    facts = [(f"{done:,} done", ""), (f"{running:,} running", "")]
    facts += _status_counts({"failed": failed, "waiting": len(counts.projection.waits)})
    facts += [(f"{counts.projection.reused:,} reused", "")] if counts.projection.reused else []
    spent = [(f"  {usage_line(counts.projection.usage)}", "dim")] if counts.projection.usage.total_tokens else []
    return [("  ", ""), *_joined(facts, ", "), *spent]


def _facts(row: Row, clock: float, width: int) -> Line:
    if row.items:
        facts = _joined(_map_facts(row, clock), "  ")
        # The width ignores the text beside the bar, or the bar would jitter from frame to frame.
        bar = min(width - 40 - 2 * len(f"{row.items:,}"), BAR_WIDTHS[-1])
        bar = max(bar, BAR_WIDTHS[0]) if width >= 42 and not row.is_open_ended else 0
        return [*_bar(row, bar), (" ", ""), *facts] if bar else facts
    if row.statuses.total() == 1 and not (row.parent and row.parent.items):
        facts = [(status, _STATUS_STYLES[status]) for status in +row.statuses if status not in ("running", "completed")]
        facts.append((duration(row.seconds(clock)), "dim"))
    else:
        facts = _status_counts({status: row.statuses[status] for status in _STATUS_STYLES})
    if row.usage.total_tokens:
        facts.append((f"{row.usage.total_tokens:,} tokens", "dim"))
    return _joined(facts, "  ")


def _items(row: Row, status: str) -> int:
    return row.earlier[status] + sum(child.statuses[status] for child in row.children.values())


def _map_facts(row: Row, clock: float) -> Line:
    total = " done" if row.is_open_ended else f"/{row.items:,}"
    facts = [(f"{_items(row, 'completed'):,}{total}", ""), *_status_counts({"failed": _items(row, "failed")})]
    if not row.open:
        facts.append((duration(row.seconds(clock)), "dim"))
    elif row.items_left and (rate := row.pace and row.pace.rate(clock)):
        pace = f"{rate:,.0f}/s" if rate >= 10 else f"{rate:.1f}/s" if rate >= 1 else f"{rate * 60:.1f}/min"
        left = row.items_left / rate
        facts.append((pace, "dim"))
        if not row.is_open_ended:
            facts.append((f"{duration(left) if left >= 59 else f'{left + 0.5:.0f}s'} left", ""))
    return facts


def _bar(row: Row, width: int) -> Line:
    done, failed = _items(row, "completed"), _items(row, "failed")
    filled = min(width, width * (done + failed) // row.items)
    red = min(width, max(1, width * failed // row.items)) if failed else 0
    green = max(0, filled - red)
    return [("█" * green, "green"), ("▒" * red, "red"), ("░" * (width - green - red), "dim")]


def _wait_line(wait: Wait) -> Line:
    if wait.kind != "approval":
        return [("◆", "yellow"), (f" {wait_line(wait)}", "")]
    call = f"{wait.tool}({bytes(wait.args_json)[:1000].decode(errors='ignore')})"
    what = one_line(f"approval: {call}")
    return [("◆", "yellow"), (f" {one_line(wait.branch)} waits for {what}", "")]


def _status_counts(counts: dict[str, int]) -> Line:
    words = {"completed": "done"}
    return [(f"{n:,} {words.get(status, status)}", _STATUS_STYLES[status]) for status, n in counts.items() if n > 0]


def _joined(pieces: Line, gap: str) -> Line:
    return [each for piece in pieces for each in ((gap, ""), piece)][1:]
