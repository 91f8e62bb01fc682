"""A tally as lines that fit a width and a height. Pure: a line is pieces of text, each with the name of a style."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple, TypeAlias

from ....actors.log.events import ApprovalRequested
from ..text import duration, one_line, usage_line
from .counts import ProgressCounts, Row

Piece: TypeAlias = tuple[str, str]
Line: TypeAlias = list[Piece]

MAX_WAITS = 3
MAX_INDENT = 6
NARROW = 100
"""Below this width, tokens and cost get a line of their own."""
BAR_WIDTHS = range(8, 31)
ASCII = str.maketrans("█▒░├└│─✓✗●◆…", "#x.+`|-+x*?~")


class _Place(NamedTuple):
    row: Row
    parent: Row
    depth: int


def frame(tally: ProgressCounts, clock: float, width: int, height: int) -> list[Line]:
    """The totals, the tree and what waits. What matters least comes last in a line, where it can be cut off."""
    waits = _wait_lines(tally, min(MAX_WAITS, height // 4))
    places = list(_walk(tally.top))
    lines = [[(duration(clock) if clock >= 1 else f"{max(0, clock):.1f}s", "bold"), *_totals(tally, places)]]
    if tally.usage.total_tokens and width < NARROW and height > 6:
        lines.append([(lines[0].pop()[0].strip(), "dim")])
    room = height - len(lines) - len(waits)
    shown = _choose(places, room)
    labels = [_shorten(label, max(10, width // 3)) for label in _labels(shown)]
    column = max(map(len, labels), default=0)
    for place, label in zip(shown, labels, strict=True):
        lines.append([_mark(place.row), (f" {label:<{column}}  ", ""), *_facts(place, clock, width - column - 4)])
    if len(shown) < min(len(places), room):
        lines.append([(f"  and {len(places) - len(shown):,} more", "dim")])
    return (lines + waits)[:height]


def summary(tally: ProgressCounts, clock: float) -> str:
    """One plain line: the totals, and the open map that has the most left to do."""
    places = list(_walk(tally.top))
    line = duration(clock) + "".join(text for text, _ in _totals(tally, places))
    if row := max((place.row for place in places if place.row.items_left), key=lambda r: r.items_left, default=None):
        line += f"; {row.name}: " + ", ".join(text for text, _ in _map_facts(row, clock))
    return line


def _walk(top: Row) -> Iterator[_Place]:
    stack = [_Place(row, top, 0) for row in reversed(top.children.values())]
    while stack:
        yield (place := stack.pop())
        stack += [_Place(row, place.row, place.depth + 1) for row in reversed(place.row.children.values())]


def _choose(places: list[_Place], room: int) -> list[_Place]:
    """Where not all fit: what is open, then what failed, then the latest. A row brings its parents, if they fit."""
    if len(places) <= room:
        return places
    parents = {place.row: place.parent for place in places}
    room -= room > 2
    chosen: set[Row] = set()

    def rank(place: _Place) -> tuple[bool, ...]:
        row = place.row
        return row.items_left > 0, row.waiting > 0, row.open > 0, row.ended["failed"] > 0

    ranked = sorted(places, key=rank)
    while len(chosen) < room:
        chain, row = [], ranked.pop().row
        while row in parents and row not in chosen:
            chain.append(row)
            row = parents[row]
        chosen.update(chain[len(chosen) - room :])
    return [place for place in places if place.row in chosen]


def _labels(places: list[_Place]) -> Iterator[str]:
    last = {place.parent: place.row for place in places}
    guides: list[str] = []
    for row, parent, depth in places:
        del guides[max(0, depth - 1) :]
        is_last = last[parent] is row
        yield "".join(guides[-MAX_INDENT:]) + (("└ " if is_last else "├ ") if depth else "") + one_line(row.name)
        guides += ["  " if is_last else "│ "] if depth else []


def _shorten(label: str, width: int) -> str:
    """The indentation goes before the name does."""
    name = label.lstrip("│├└ ")
    if len(label) <= width:
        return label
    return label[-width:] if len(name) <= width else name[: width - 1] + "…"


def _mark(row: Row) -> Piece:
    if row.open:
        return ("◆", "yellow") if row.waiting == row.open else ("●", "cyan")
    if row.ended["completed"]:
        return "✓", "yellow" if row.ended["failed"] else "green"
    return ("✗", "red") if row.ended["failed"] else ("─", "dim")


def _totals(tally: ProgressCounts, places: list[_Place]) -> Line:
    # A map or a sequence only holds the agents that do the work, so it would count that work twice.
    rows = [place.row for place in places if place.row.type in ("function", "llm", "a2a")]
    waiting = len(tally.waits)
    done, failed = (sum(row.ended[status] for row in rows) for status in ("completed", "failed"))
    facts = [(f"{done:,} done", ""), (f"{sum(row.open - row.waiting for row in rows):,} running", "")]
    facts += _counts((failed, "failed", "red"), (waiting, "waiting", "yellow"))
    spent = [(f"  {usage_line(tally.usage)}", "dim")] if tally.usage.total_tokens else []
    return [("  ", ""), *_joined(facts, ", "), *spent]


def _facts(place: _Place, clock: float, width: int) -> Line:
    row = place.row
    if row.items:
        facts = _joined(_map_facts(row, clock), "  ")
        # The bar's width does not follow the text's, which changes with each frame.
        bar = min(width - 40 - 2 * len(f"{row.items:,}"), BAR_WIDTHS[-1])
        bar = max(bar, BAR_WIDTHS[0]) if width >= 42 else 0
        return [*_bar(row, bar), (" ", ""), *facts] if bar else facts
    done, failed, cancelled = row.ended.values()
    if row.open + done + failed + cancelled == 1 and not place.parent.items:
        facts = [("waiting", "yellow")] * row.waiting + [("failed", "red")] * failed
        facts += [("cancelled", "dim")] * cancelled + [(duration(row.seconds(clock)), "dim")]
    else:
        facts = _counts(
            (row.open - row.waiting, "running", "cyan"),
            (row.waiting, "waiting", "yellow"),
            (done, "done", ""),
            (failed, "failed", "red"),
            (cancelled, "cancelled", "dim"),
        )
    if row.usage.total_tokens:
        facts.append((f"{row.usage.total_tokens:,} tokens", "dim"))
    return _joined(facts, "  ")


def _items(row: Row, status: str) -> int:
    return sum(child.ended[status] for child in row.children.values())


def _map_facts(row: Row, clock: float) -> Line:
    facts = [(f"{_items(row, 'completed'):,}/{row.items:,}", ""), *_counts((_items(row, "failed"), "failed", "red"))]
    if not row.open:
        facts.append((duration(row.seconds(clock)), "dim"))
    elif row.items_left and (rate := row.pace and row.pace.rate(clock)):
        pace = f"{rate:,.0f}/s" if rate >= 10 else f"{rate:.1f}/s" if rate >= 1 else f"{rate * 60:.1f}/min"
        left = row.items_left / rate
        facts += [(pace, "dim"), (f"{duration(left) if left >= 59 else f'{left + 0.5:.0f}s'} left", "")]
    return facts


def _bar(row: Row, width: int) -> Line:
    done, failed = _items(row, "completed"), _items(row, "failed")
    filled = min(width, width * (done + failed) // row.items)
    red = min(width, max(1, width * failed // row.items)) if failed else 0
    green = max(0, filled - red)
    return [("█" * green, "green"), ("▒" * red, "red"), ("░" * (width - green - red), "dim")]


def _wait_lines(tally: ProgressCounts, most: int) -> list[Line]:
    lines = []
    for branch, waits in islice(tally.waits.items(), most):
        event = next(iter(waits.values()))
        what = "a message"
        if isinstance(event, ApprovalRequested):
            what = one_line(f"approval: {event.tool}({bytes(event.args_json)[:1000].decode(errors='ignore')})")
        lines.append([("◆", "yellow"), (f" {one_line(branch)} waits for {what}", "")])
    return lines


def _counts(*counts: tuple[int, str, str]) -> Line:
    return [(f"{count:,} {word}", style) for count, word, style in counts if count > 0]


def _joined(pieces: Line, gap: str) -> Line:
    return [each for piece in pieces for each in ((gap, ""), piece)][1:]
