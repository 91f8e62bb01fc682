"""Runs the property tests for long: generated topologies under many schedules, and then the session's machine."""

import argparse
import itertools
import json
import logging
import multiprocessing
import os
import shlex
import signal
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from pathlib import Path

import hypothesis

sys.path.append(str(Path(__file__).parents[1]))

import entity_topologies
from test_generated import check
from test_generated_entities import check_entities
from test_generated_streams import check_streams
from test_session_machine import Session, explore
from topologies import attended_descriptions, descriptions

SEEDS = 25
"""Schedules for each topology."""
BATCH = 40
"""Topologies from one run of Hypothesis, which begins each run with its simplest."""
SCHEDULES_PER_SESSION = 100
HUNG_SECONDS = 300
"""Most topologies take about a second, and a slow one on a busy machine a minute."""
COMMAND = "python tests/properties/soak.py"


class NoLoggedErrors(logging.Handler):
    """A crashed handler or a lost task is only logged, so it has to be looked for."""

    def __enter__(self):
        self.errors = []
        logging.root.addHandler(self)

    def emit(self, record):
        if record.levelno >= logging.ERROR:
            self.errors.append(self.format(record))

    def __exit__(self, kind, error, trace):
        logging.root.removeHandler(self)
        assert error or not self.errors, "\n".join(self.errors)


class Hung(KeyboardInterrupt):
    """Of this kind, so that neither the runtime nor the event loop takes it."""


def hung(*_):
    raise Hung(f"the topology has taken more than {HUNG_SECONDS} s")


def check_any(description):
    if "attended" in description:
        return check_streams(description, SEEDS)
    return (check_entities if "entities" in description else check)(description, SEEDS)


def generate(seed, count):
    """Of four batches, one is of entities and one of streaming maps."""
    found = {}

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=5 * count, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given([entity_topologies.descriptions(), attended_descriptions, descriptions, descriptions][seed % 4])
    def collect(description):
        found[json.dumps(description)] = description

    collect()
    # Hypothesis follows an example with several near copies, and those would soak little that is new.
    return list(found.values())[::-1][:: max(1, len(found) // count)][:count]


def soak_topologies(seed, count):
    counts, faults, failures = Counter(), Counter(), []
    signal.signal(signal.SIGALRM, hung)
    for description in generate(seed, count):
        counts["topologies"] += 1
        signal.setitimer(signal.ITIMER_REAL, HUNG_SECONDS, 1)
        try:
            with NoLoggedErrors():
                report = check_any(description)
        except (Exception, Hung):
            replay = shlex.quote(json.dumps(description, separators=(",", ":")))
            failures.append(f"{traceback.format_exc(limit=-3)}To reproduce: {COMMAND} --topology {replay}")
        else:
            counts.update(schedules=report.schedules, compared=report.compared, entities=report.entities)
            faults.update(report.faults)
        signal.setitimer(signal.ITIMER_REAL, 0)
    return counts, faults, failures


def soak_sessions(seed, examples):
    try:
        with NoLoggedErrors():
            explore(examples, steps=50, machine=hypothesis.seed(seed)(lambda: Session()))
    except Exception:
        return f"{traceback.format_exc(limit=-3)}To reproduce: {COMMAND} --sessions {examples} --seed {seed}"
    return None


def soak(schedules, jobs, seed):
    counts, faults, failures = Counter(), Counter(), 0
    seeds = itertools.count(seed * 1_000_000)
    began = reported = time.monotonic()
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        pending = {}
        while True:
            # A failed topology counts as its share, so that a soak in which all fail still ends.
            while len(pending) < jobs and (
                (left := schedules - counts["schedules"] - SEEDS * (failures + sum(pending.values()))) > 0
            ):
                count = min(BATCH, -(-left // SEEDS))
                pending[pool.submit(soak_topologies, next(seeds), count)] = count
            if not pending:
                break
            for batch in wait(pending, return_when=FIRST_COMPLETED).done:
                del pending[batch]
                more_counts, more_faults, failed = batch.result()
                counts.update(more_counts)
                faults.update(more_faults)
                failures += len(failed)
                for failure in failed:
                    print(f"\n{failure}\n", flush=True)
            if time.monotonic() - reported > 20:
                reported = time.monotonic()
                print(f"{reported - began:.0f} s: {counts['schedules']:,} schedules, {failures} failures", flush=True)

        examples = max(1, schedules // SCHEDULES_PER_SESSION // jobs)
        print(f"{time.monotonic() - began:.0f} s: {examples * jobs:,} sessions of the state machine", flush=True)
        for failure in filter(None, pool.map(soak_sessions, seeds, [examples] * jobs)):
            failures += 1
            print(f"\n{failure}\n", flush=True)

    totals = {name: counts[name] for name in ("topologies", "entities", "schedules", "compared")}
    totals |= {f"fault: {kind}": count for kind, count in sorted(faults.items())}
    totals |= {"sessions": examples * jobs, "seconds": round(time.monotonic() - began), "failures": failures}
    for name, count in totals.items():
        print(f"{name:<28}{count:>10,}")
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=100_000, help="how many schedules to run")
    parser.add_argument("--jobs", type=int, default=os.cpu_count() or 1, help="how many processes to run them in")
    parser.add_argument("--seed", type=int, default=0, help="another seed gives other topologies and sessions")
    parser.add_argument("--topology", type=json.loads, metavar="JSON", help="check only this description")
    parser.add_argument("--sessions", type=int, metavar="N", help="run only the state machine, N times")
    options = parser.parse_args()
    if options.schedules < 1 or options.jobs < 1:
        parser.error("--schedules and --jobs must be at least 1")
    if options.topology:
        with NoLoggedErrors():
            print(check_any(options.topology))
    elif options.sessions:
        sys.exit(soak_sessions(options.seed, options.sessions))
    else:
        sys.exit(1 if soak(options.schedules, options.jobs, options.seed) else 0)


if __name__ == "__main__":
    main()
