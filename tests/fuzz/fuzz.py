"""Runs atheris on the targets of `fuzz_targets`. `make fuzz` starts it.

A target goes on after a failure, and keeps one input for each place that fails, in .fuzz/TARGET/findings. Its corpus
is kept beside that, so a later run continues the search.
"""

import argparse
import os
import random
import re
import shutil
import signal
import sys
import traceback
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1]))

WORK = Path(__file__).parents[2] / ".fuzz"
MAX_INPUT_BYTES = 4096
CPU_SECONDS_AN_INPUT = 3
TOKEN = re.compile(rb'"(?:[^"\\\n]|\\.)*"|[\w.+-]+|\{[^{}]*\}|\[[^\[\]]*\]|[^\w\s]')
ODD_VALUES = [*b'null true 0 -1 1.5 1e999 "" [] {} [null] [[]] {"a":{}} "\\ud83d" "\\u0000"'.split(), b"9" * 30]


class TooSlow(BaseException):
    """Not an `Exception`, so that no handler in a parser takes it."""


def too_slow(*_):
    raise TooSlow(f"one input took {CPU_SECONDS_AN_INPUT} s of processor time")


def search(name, target, seeds, minutes):
    corpus, findings = WORK / name / "corpus", WORK / name / "findings"
    shutil.rmtree(findings, ignore_errors=True)
    findings.mkdir(parents=True)
    corpus.mkdir(exist_ok=True)
    os.dup2(os.open(WORK / name / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644), sys.stderr.fileno())
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    tokens = sorted({token for seed in seeds for token in TOKEN.findall(seed)})

    def mutate(data, max_size, seed):
        """Changing bytes nearly always breaks the syntax, so half of the mutations change a token or a line."""
        rng, spans = random.Random(seed), [found.span() for found in TOKEN.finditer(data)]
        if not spans or rng.random() < 0.5:
            return atheris.Mutate(data, max_size)
        if rng.random() < 0.25:
            lines = data.splitlines(keepends=True)
            lines.insert(rng.randrange(len(lines)), rng.choice((rng.choice(seeds) or data).splitlines(keepends=True)))
            return b"".join(lines)[:max_size]
        start, end = rng.choice(spans)
        [new] = rng.choices([rng.choice(tokens), rng.choice(ODD_VALUES), b"", data[start:end] * 70], [20, 10, 5, 1])
        return (data[:start] + new + data[end:])[:max_size]

    def test(data):
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS_AN_INPUT)
            target(data)
        except (Exception, TooSlow) as error:
            frames = traceback.extract_tb(error.__traceback__)
            frame = next((frame for frame in reversed(frames) if "/tellask/" in frame.filename), frames[-1])
            path = findings / f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
            if not path.exists():
                path.write_bytes(data)
                print(f"FOUND {path}\n{traceback.format_exc(-6)}", file=sys.stderr, flush=True)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    signal.signal(signal.SIGVTALRM, too_slow)
    flags = {
        "max_total_time": round(minutes * 60),
        "max_len": MAX_INPUT_BYTES,
        "len_control": 100,
        "artifact_prefix": f"{findings}/",
        "report_slow_units": 600,
        "print_final_stats": 1,
    }
    arguments = [sys.argv[0], str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())]
    atheris.Setup(arguments, test, custom_mutator=mutate)
    atheris.Fuzz()


def report(name, status, usage):
    """Print how a target's search went, and give whether it failed."""
    log = WORK / name / "log"
    progress = re.findall(r"^#(\d+)\s.*cov: (\d+)", log.read_text(errors="replace"), re.MULTILINE)
    runs, edges = progress[-1] if progress else (0, 0)
    found, seconds = len(list((WORK / name / "findings").iterdir())), usage.ru_utime + usage.ru_stime
    counts = f"{int(runs):,} inputs in {seconds:.0f} s of processor time, {edges} edges, {found} findings"
    print(f"{name}: {counts}{', and it crashed' * bool(status)}; see {log}", flush=True)
    return bool(status or found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help="the default is all")
    parser.add_argument("--minutes", type=float, default=10, help="for each target")
    parser.add_argument("--jobs", type=int, default=1, help="how many targets run at a time")
    options = parser.parse_args()
    with atheris.instrument_imports(include=["tellask"]):
        from fuzz_targets import TARGETS
    if not set(options.targets) <= set(TARGETS):
        parser.error(f"the targets are {', '.join(TARGETS)}")
    waiting, running, failed = list(options.targets or TARGETS), {}, False
    while waiting or running:
        if waiting and len(running) < options.jobs:
            name = waiting.pop(0)
            if not (pid := os.fork()):  # libFuzzer ends its process when it is done.
                search(name, *TARGETS[name], options.minutes)
            running[pid] = name
        else:
            pid, status, usage = os.wait3(0)
            failed |= report(running.pop(pid), status, usage)
    sys.exit(failed)


if __name__ == "__main__":
    main()
