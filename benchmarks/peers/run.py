"""Runs the same work on tellask and on its peers, in turn, each measurement in a fresh process."""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import chart
import report
from environments import HERE, HOME, ROOT, command_of, install, lacks
from work import IMPORTS, NAMES, PEERS, WORKS, Work

TIMEOUT_SECONDS = 900

# Nothing else is inherited, so no key, proxy, exporter or setting of Python's reaches a child.
ENVIRONMENT = {
    **{name: os.environ[name] for name in ("PATH", "HOME", "LD_LIBRARY_PATH") if name in os.environ},
    "ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS": "false",
    "ADK_ENABLE_IN_MEMORY_SESSION_SERVICE_LIGHT_COPY": "1",
    "AUTOGEN_DISABLE_RUNTIME_TRACING": "true",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "true",
    "OTEL_SDK_DISABLED": "true",
    "OPENAI_API_KEY": "unused",
}


@contextmanager
def mock_server() -> Iterator[str]:
    with subprocess.Popen([sys.executable, HERE / "mock.py"], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def measure(system: str, work: Work, scale: float, url: str) -> dict[str, float]:
    # The system's temporary folder is often in memory, where a sync costs nothing.
    with tempfile.TemporaryDirectory(prefix="store-", dir=HOME) as folder:
        arguments = [HERE / "trial.py", system, work.name, str(scale), folder, url]
        if work.shape == "import":
            timed = f"import time; began = time.perf_counter(); {IMPORTS[system]}; took = time.perf_counter() - began"
            arguments = ["-c", timed + """; print('{"seconds": %f}' % took)"""]
        child = subprocess.run(
            [*command_of(system), *arguments],
            cwd=folder,
            env={**ENVIRONMENT, "OPENAI_BASE_URL": url},
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
    if child.returncode:
        raise SystemExit(f"{NAMES[system]} failed at {work.name}:\n{child.stderr[-4000:]}")
    return json.loads(child.stdout.splitlines()[-1])


def measure_in_turn(work: Work, options: argparse.Namespace, url: str) -> dict[str, list[dict[str, float]]]:
    samples = {system: [] for system in work.systems if system in options.systems}
    spent = Counter()
    if work.shape == "import":
        for system in samples:
            # The first import writes the bytecode caches.
            measure(system, work, options.scale, url)
    for repeat in range(options.repeats):
        for system, taken in samples.items():
            if system in PEERS and repeat and spent[system] / len(taken) + spent[system] > options.budget:
                continue
            began = time.monotonic()
            taken.append(measure(system, work, options.scale, url))
            spent[system] += time.monotonic() - began
            shown = report.figure(report.value(work, taken[-1]))
            print(f"{work.name:<9}{NAMES[system]:<14}{shown:>9} {work.unit}", file=sys.stderr)
    return samples


def measure_all(options: argparse.Namespace) -> report.Results:
    HOME.mkdir(exist_ok=True)
    works = [work for work in WORKS.values() if work.name in options.only and {*work.systems} & {*options.systems}]
    peers = [peer for peer in PEERS if peer in options.systems and any(peer in work.systems for work in works)]
    for peer in tuple(peers):
        if lack := lacks(peer):
            print(f"{NAMES[peer]} is skipped, because it needs {lack}", file=sys.stderr)
            peers.remove(peer)
            options.systems = [system for system in options.systems if system != peer]
    machine = f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, Python {platform.python_version()}"
    results = report.Results(machine, options.scale, options.repeats, {peer: install(peer) for peer in peers}, {})
    with mock_server() as url:
        for work in works:
            results.samples[work.name] = measure_in_turn(work, options, url)
            # After each work, so that a failure later on loses little.
            options.save.write_text(json.dumps(asdict(results), indent=1) + "\n")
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
    add("--repeats", type=int, default=5, metavar="N", help="measurements of each system at each work (5)")
    add("--budget", type=float, default=60, metavar="SECONDS", help="a peer repeats a work only within this (60)")
    add("--scale", type=float, default=1, help="multiplies the number of agents or entities, or a lone one's steps")
    add("--save", type=Path, default=HOME / "last.json", metavar="JSON", help="where results go (.bench/last.json)")
    add("--load", type=Path, metavar="JSON", help="report saved results, and measure nothing")
    add(
        "--chart", type=Path, metavar="SVG", help="where the chart goes (docs/benchmarks.svg, if the results are whole)"
    )
    options = parser.parse_args()
    if options.repeats < 1 or options.scale <= 0:
        parser.error("--repeats and --scale must be positive")
    results = report.Results(**json.loads(options.load.read_text())) if options.load else measure_all(options)
    print(report.text(results))
    # A partial or scaled run must not replace the README's chart.
    whole = results.scale == 1 and all({*results.medians(name)} == {*WORKS[name].systems} for name in chart.PANELS)
    if path := options.chart or (whole and ROOT / "docs" / "benchmarks.svg"):
        path.write_text(chart.svg(results))
        print(f"\nThe chart is in {os.path.relpath(path)}")


if __name__ == "__main__":
    main()
