"""Runs the same work on tellask, its first release, a loop with no runtime, and its peers."""

import argparse
import os
import platform
import sys
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

import chart
import report
import tables
from environments import HOME, INSTALLED, ROOT, install, lacks
from measuring import measure_all
from results import WINDOW_SECONDS, Results
from work import NAMES, WORKS


def measure(options: argparse.Namespace) -> Results:
    HOME.mkdir(exist_ok=True)
    works = [replace(work, repeats=options.repeats or work.repeats) for work in WORKS.values()]
    works = [work for work in works if work.name in options.only]
    systems = [system for system in NAMES if system in options.systems and any(system in w.systems for w in works)]
    if not systems:
        raise SystemExit("none of those systems does any of that work")
    versions = {}
    for system in [system for system in systems if system in INSTALLED]:
        if lack := lacks(system):
            print(f"{NAMES[system]} is skipped, because it needs {lack}", file=sys.stderr)
            systems.remove(system)
        else:
            versions[system] = install(system)
    machine = f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, Python {platform.python_version()}"
    results = Results(machine, options.scale, options.window, versions)
    plan = {work: [system for system in work.systems if system in systems] for work in works}
    for _ in measure_all(results, plan, options.budget, options.minutes * 60):
        # After each turn, so that an interrupted run can still be reported.
        results.save(options.save)
    return results


def some_of(known: Collection[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return text.split(",")

    return names


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    add = parser.add_argument
    add("--only", type=some_of(WORKS), default=WORKS, metavar="WORK,...", help=", ".join(WORKS))
    add("--systems", type=some_of(NAMES), default=NAMES, metavar="SYSTEM,...", help=", ".join(NAMES))
    add("--repeats", type=int, metavar="N", help="samples of each system at each work (3 or 5, by the work)")
    add("--window", type=float, default=WINDOW_SECONDS, metavar="SECONDS", help="the least clocked in a sample (2)")
    add("--budget", type=float, default=10, metavar="SECONDS", help="all but ours and the best peer repeat in it (10)")
    add("--minutes", type=float, default=20, help="leave out the repeats that would end later than this (20)")
    add("--scale", type=float, default=1, help="multiplies the number of agents or entities, or a lone one's steps")
    add("--save", type=Path, default=HOME / "last.json", metavar="JSON", help="where results go (.bench/last.json)")
    add("--load", type=Path, metavar="JSON", help="report saved results, and measure nothing")
    add("--chart", type=Path, metavar="SVG", help="where the chart goes (docs/benchmarks.svg, after a whole run)")
    options = parser.parse_args()
    if options.scale <= 0 or (options.repeats is not None and options.repeats < 1):
        parser.error("--repeats and --scale must be positive")
    results = Results.load(options.load) if options.load else measure(options)
    print(report.text(results))
    markdown = (options.load or options.save).with_suffix(".md")
    markdown.write_text(tables.markdown(results))
    print(f"\nThe tables are in {os.path.relpath(markdown)}")
    # A partial or scaled run must not replace the README's chart.
    whole = results.is_full_size and all({*results.systems(name)} == {*WORKS[name].systems} for name in chart.PANELS)
    if path := options.chart or (whole and ROOT / "docs" / "benchmarks.svg"):
        path.write_text(chart.svg(results))
        print(f"The chart is in {os.path.relpath(path)}")
    sys.exit(bool(results.failures))


if __name__ == "__main__":
    main()
