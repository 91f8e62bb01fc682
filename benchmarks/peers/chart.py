"""The README's chart: a panel of bars for each work, with a linear scale of its own that starts at zero."""

from html import escape

from results import UNITS, Results, figure
from work import NAMES, PEERS

PANELS = ("memory", "sqlite", "turns", "http", "sessions", "steps")
_COLUMN, _GAP, _LABEL, _BAR, _ROW, _HEADING, _MARGIN = 410, 30, 108, 240, 21, 62, 16
# It has a background of its own, because a page's theme need not be the one that the browser reports.
_STYLE = """
text { font: 13px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.card { fill: #fff } .strong { font-weight: 600 } .note { font-size: 12px; fill: #59636e }
.ours { fill: #0969da } .first { fill: #9cc7f5 } .peer { fill: #9aa4af }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .card { fill: #0d1117 } .note { fill: #9ba4ae }
  .ours { fill: #4493f8 } .first { fill: #27507f } .peer { fill: #636e7b }
}
"""


def svg(results: Results) -> str:
    names = [name for name in PANELS if results.lead(name, results.best_peer(name))]
    shapes, top = [], _MARGIN
    for pair in (names[start : start + 2] for start in range(0, len(names), 2)):
        for column, name in enumerate(pair):
            left = _MARGIN + column * (_COLUMN + _GAP)
            shapes += [f'<g transform="translate({left} {top})">', *_panel(results, name), "</g>"]
        top += _HEADING + _ROW * max(len(_medians(results, name)) for name in pair) + 20
    footer = f"Medians. SQLite has synchronous=FULL. The limit is a loop with no runtime. {results.machine}."
    width, height = 2 * (_MARGIN + _COLUMN) + _GAP, top + 6 + _MARGIN
    size = f'width="{width}" height="{height}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width} {height}">',
            "<title>tellask and its peers at the same work</title>",
            f"<style>{_STYLE}</style>",
            f'<rect class="card" {size} rx="8"/>',
            *shapes,
            _text(_MARGIN, top + 4, footer, "note"),
            "</svg>\n",
        ]
    )


def _medians(results: Results, name: str) -> dict[str, float]:
    """The limit has no bar, since beside its length the others could not be told apart."""
    systems = [system for system in results.systems(name) if system in ("tellask", "first", *PEERS)]
    return {system: results.spread(name, system).median for system in systems}


def _panel(results: Results, name: str) -> list[str]:
    work, medians = results.work(name), _medians(results, name)
    lead = results.lead(name, results.best_peer(name))
    unit = UNITS[work.unit] + (", so shorter is better" if work.unit == "s" else "")
    if limit := results.spread(name, "limit"):
        unit += f"; the limit is {figure(limit.median)}"
    shapes = [
        _text(0, 14, work.title, "strong"),
        _text(0, 32, unit, "note"),
        _text(0, 48, f"{lead.low:.1f} to {lead.high:.1f} times as fast as the best peer", "note"),
    ]
    for row, system in enumerate(sorted(medians, key=medians.get, reverse=work.unit != "s")):
        y = _HEADING + row * _ROW
        length = max(1, _BAR * medians[system] / max(medians.values()))
        bar, weight = {"tellask": ("ours", "strong"), "first": ("first", "plain")}.get(system, ("peer", "plain"))
        shapes += [
            _text(0, y + 11, NAMES[system], weight),
            f'<rect class="{bar}" x="{_LABEL}" y="{y}" width="{length:.1f}" height="14" rx="2"/>',
            _text(_LABEL + length + 6, y + 11, figure(medians[system]), weight),
        ]
    return shapes


def _text(x: float, y: float, words: str, style: str) -> str:
    return f'<text class="{style}" x="{x:.0f}" y="{y:.0f}">{escape(words)}</text>'
