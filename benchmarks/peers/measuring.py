"""Decides which system is measured when, and runs each measurement in a fresh process."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import mean

from environments import HERE, HOME, command_of
from meters import Sample
from results import Results, figure, speed
from work import IMPORTS, NAMES, OURS, Work

TIMEOUT_SECONDS = 900
_TIMED_IMPORT = """
import time
began, cpu = time.perf_counter(), time.process_time()
{}
print(time.perf_counter() - began, time.process_time() - cpu)
"""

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


class Failed(Exception):
    pass


def measure_all(
    results: Results, plan: dict[Work, list[str]], budget_seconds: float, total_seconds: float
) -> Iterator[None]:
    """Adds samples to the results, and yields after each turn, in which one work's systems run one after another.

    Each system runs once. Ours and the best peer then repeat, and the others do so within the budget. No turn but a
    work's first starts unless it is likely to end within the total.
    """
    deadline = time.monotonic() + total_seconds
    took: dict[Work, dict[str, list[float]]] = {work: defaultdict(list) for work in plan}
    with _mock_server() as url:
        for work, repeat in _turns(list(plan)):
            systems = plan[work]
            if repeat:
                always = (*OURS, results.best_peer(work.name))
                systems = [system for system in systems if system not in results.failures.get(work.name, ())]
                expected = {system: mean(took[work][system]) for system in systems}
                affordable = [each for each in systems if sum(took[work][each]) + expected[each] <= budget_seconds]
                systems = [system for system in systems if system in always or system in affordable]
                if time.monotonic() + sum(expected[system] for system in systems) > deadline:
                    continue
            # Whatever going first is worth, it is not always the same system's.
            for system in reversed(systems) if repeat % 2 else systems:
                took[work][system].append(_add_sample(results, work, system, url))
            results.seconds[work.name] = sum(map(sum, took[work].values()))
            yield


def _turns(works: list[Work]) -> list[tuple[Work, int]]:
    """Spreads each work's repeats over the whole run, so that a slow minute or the deadline costs no work much."""
    turns = [(work, repeat) for work in works for repeat in range(work.repeats)]
    return sorted(turns, key=lambda turn: turn[1] / turn[0].repeats)


def _add_sample(results: Results, work: Work, system: str, url: str) -> float:
    """Gives the seconds that it took. A failure is kept, and the run goes on."""
    began = time.monotonic()
    try:
        sample = _time_import(results, system, url) if work.shape == "import" else _trial(results, work, system, url)
    except (Failed, subprocess.TimeoutExpired) as error:
        results.failures.setdefault(work.name, {})[system] = str(error)
        outcome = f"FAILED\n{error}"
    else:
        results.samples.setdefault(work.name, {}).setdefault(system, []).append(sample)
        outcome = f"{figure(speed(work, sample)):>9} {work.unit}"
    took = time.monotonic() - began
    print(f"{work.name:<15}{NAMES[system]:<14}{took:5.0f} s  {outcome}", file=sys.stderr)
    return took


def _trial(results: Results, work: Work, system: str, url: str) -> Sample:
    arguments = [HERE / "trial.py", system, work.name, str(results.scale), str(results.window_seconds), url]
    return Sample(**json.loads(_last_line(system, arguments, url)))


def _time_import(results: Results, system: str, url: str) -> Sample:
    """Each round is a process, since a process imports only once."""
    arguments = ["-c", _TIMED_IMPORT.format(IMPORTS[system])]
    if system not in results.samples.get("import", ()):
        # The first import writes the bytecode caches.
        _last_line(system, arguments, url)
    sample = Sample()
    while not sample.rounds or sample.seconds < results.window_seconds:
        seconds, cpu_seconds = map(float, _last_line(system, arguments, url).split())
        sample.seconds += seconds
        sample.cpu_seconds += cpu_seconds
        sample.count = sample.rounds = sample.rounds + 1
    return sample


def _last_line(system: str, arguments: list, url: str) -> str:
    # The system's temporary folder is often in memory, where a sync costs nothing.
    with tempfile.TemporaryDirectory(prefix="store-", dir=HOME) as folder:
        child = subprocess.run(
            [*command_of(system), *arguments],
            cwd=folder,
            env={**ENVIRONMENT, "OPENAI_BASE_URL": url},
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
    if child.returncode:
        raise Failed(child.stderr[-4000:].strip() or f"it exited with {child.returncode}")
    return child.stdout.splitlines()[-1]


@contextmanager
def _mock_server() -> Iterator[str]:
    with subprocess.Popen([sys.executable, HERE / "mock.py"], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()
