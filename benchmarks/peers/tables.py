"""The results as the Markdown tables of docs/benchmarks.md."""

from collections.abc import Iterable

from report import TARGETS, gain_with_threshold
from results import (
    UNITS,
    Measure,
    Results,
    agent_kb,
    base_mb,
    busiest_percent,
    client_percent,
    commits,
    cores,
    cpu_micros,
    figure,
    speed,
)
from work import NAMES, OURS, WORKERS, WORKS

_RAISED = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


def markdown(results: Results) -> str:
    names = [name for name in WORKS if results.systems(name)]
    runtimes = [name for name in names if not WORKS[name].counts]
    served = [name for name in names if WORKS[name].systems == tuple(WORKERS)]
    entities = [name for name in names if name not in runtimes + served]
    sections = {
        "Beside other runtimes": _beside(results, runtimes, speed),
        "Against the first release": _against_first(results, runtimes),
        "Memory for each live agent": _memory(results, [name for name in runtimes if WORKS[name].together]),
        "Commits": _commits(results, runtimes),
        "Entities": _beside(results, entities, speed),
        "Entities' commits": _commits(results, entities),
        "Workers": _workers(results, served),
        "Targets": _targets(results),
    }
    versions = "; ".join(f"{NAMES[system]}: {version}" for system, version in results.versions.items())
    size = f"Scale {results.scale:g}, windows of {results.window_seconds:g} s."
    parts = [f"{results.machine}. {size} {versions}".strip()]
    return "\n\n".join(parts + [f"## {title}\n\n{table}" for title, table in sections.items() if table]) + "\n"


def _beside(results: Results, names: list[str], measure: Measure) -> str:
    systems = _systems(results, names)
    rows = [
        [
            f"{results.work(name).title}, {UNITS[WORKS[name].unit] if measure is speed else 'KB each'}",
            *(_cell(results, name, system, measure) for system in systems),
            results.lead(name, results.best_peer(name, measure), measure),
        ]
        for name in names
    ]
    return _table(["Work", *map(NAMES.get, systems), "Lead over the best peer"], rows)


def _cell(results: Results, name: str, system: str, measure: Measure) -> str | None:
    """A raised number is the count of samples, where there are fewer than the work asks for."""
    if not (spread := results.spread(name, system, measure)):
        return None
    count = len(results.samples[name][system])
    mark = f" {count}".translate(_RAISED) if count < WORKS[name].repeats else ""
    return (str(spread) if system in OURS and system != "first" else figure(spread.median)) + mark


def _against_first(results: Results, names: list[str]) -> str:
    rows = [
        [results.work(name).title, lead, results.lead(name, "first", cpu_micros)]
        for name in names
        if (lead := results.lead(name, "first"))
    ]
    if gain := gain_with_threshold(results):
        rows.append([f"{results.work('crowd_gc').title}, against 0.1.0 at Python's default", gain, None])
    return _table(["Work", "Lead in speed", "Lead in CPU time"], rows)


def _memory(results: Results, names: list[str]) -> str:
    if not names:
        return ""
    bases = [results.spread(names[0], system, base_mb) for system in _systems(results, names)]
    row = ["Imports and the warm-up, MB", *(base and f"{base.median:.0f}" for base in bases), None]
    return f"{_beside(results, names, agent_kb)}\n{_row(row)}"


def _commits(results: Results, names: list[str]) -> str:
    def count(name: str, system: str) -> str | None:
        spread = results.spread(name, system, commits)
        return f"{spread.median:,.0f}" if spread and spread.median else None

    # How much the busy work gets done differs by system, so its counts could not be compared.
    names = [name for name in names if not WORKS[name].busy_seconds and any(count(name, each) for each in NAMES)]
    systems = [system for system in NAMES if any(count(name, system) for name in names)]
    rows = [[results.work(name).title, *(count(name, system) for system in systems)] for name in names]
    return _table(["Commits", *map(NAMES.get, systems)], rows)


def _workers(results: Results, names: list[str]) -> str:
    def both(name: str, measure: Measure, form: str) -> str:
        return ", ".join(form.format(results.spread(name, system, measure).median) for system in WORKERS)

    rows = [
        [
            f"{results.work(name).title}, {UNITS[WORKS[name].unit]}",
            *(_cell(results, name, system, speed) for system in WORKERS),
            lead,
            both(name, commits, "{:,.0f}"),
            both(name, cores, "{:.2f}"),
            both(name, client_percent, "{:.0f}%"),
            both(name, busiest_percent, "{:.0f}%"),
        ]
        for name in names
        if (lead := results.lead(name, "one_worker", ours="two_workers"))
    ]
    shares = ["Load generator's share", "Busiest worker's share"]
    return _table(["Work", *map(NAMES.get, WORKERS), "Lead", "Commits", "Cores used", *shares], rows)


def _targets(results: Results) -> str:
    rows = [
        [
            results.work(target.work).title + (", in memory used" if target.measure is agent_kb else ""),
            NAMES[target.other],
            lead,
            f"{target.times:g}: {target.verdict(results)}",
        ]
        for target in TARGETS
        if (lead := target.lead(results))
    ]
    return _table(["Work", "Against", "Lead", "Target"], rows)


def _systems(results: Results, names: list[str]) -> list[str]:
    return list(dict.fromkeys(system for name in names for system in results.systems(name)))


def _table(head: list[str], rows: list[list]) -> str:
    return "\n".join([_row(head), "|---" * len(head) + "|", *map(_row, rows)]) if rows else ""


def _row(cells: Iterable[object]) -> str:
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells)
