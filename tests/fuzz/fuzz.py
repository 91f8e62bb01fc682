"""Runs atheris on the targets of `fuzz_targets`, one after another. `make fuzz` starts it.

A target goes on after a failure, and keeps one input for each place that fails, in .fuzz/TARGET/findings. Its corpus
is kept beside that, so a later run continues the search.
"""

import argparse
import random
import re
import shutil
import signal
import subprocess
import sys
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

WORK = Path(__file__).parents[2] / ".fuzz"
MAX_INPUT_BYTES = 8192
CPU_SECONDS_AN_INPUT = 3
TOKEN = re.compile(rb'"(?:[^"\\\n]|\\.)*"|[\w.+-]+|\{[^{}]*\}|\[[^\[\]]*\]|[^\w\s]')
ODD_VALUES = [*b'null true 0 -1 1.5 1e999 "" [] {} [null] [[]] {"a":{}} "\\ud83d" "\\u0000"'.split(), b"9" * 30]


class TooSlow(BaseException):
    """Not an `Exception`, so that no handler in a parser takes it."""


def too_slow(*_):
    raise TooSlow(f"one input took {CPU_SECONDS_AN_INPUT} s of processor time")


def search(name, minutes):
    import atheris

    with atheris.instrument_imports(include=["tellask"]):
        from fuzz_targets import TARGETS
    target, seeds = TARGETS[name]
    corpus, findings = WORK / name / "corpus", WORK / name / "findings"
    corpus.mkdir(parents=True, exist_ok=True)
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
        new = rng.choice([rng.choice(tokens), rng.choice(tokens), rng.choice(ODD_VALUES), data[start:end] * 70])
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
        "artifact_prefix": f"{findings}/",
        "report_slow_units": 600,
        "print_final_stats": 1,
    }
    arguments = [sys.argv[0], str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())]
    atheris.Setup(arguments, test, custom_mutator=mutate)
    atheris.Fuzz()


def passes(name, minutes):
    """libFuzzer ends its process when it is done, so each target gets its own."""
    findings, log = WORK / name / "findings", WORK / name / "log"
    shutil.rmtree(findings, ignore_errors=True)
    findings.mkdir(parents=True)
    with log.open("w") as file:
        command = [sys.executable, __file__, name, f"--minutes={minutes}", "--here"]
        status = subprocess.run(command, stdout=file, stderr=file).returncode
    progress = re.findall(r"^#(\d+)\s.*cov: (\d+)", log.read_text(errors="replace"), re.MULTILINE)
    runs, edges = progress[-1] if progress else (0, 0)
    found = len(list(findings.iterdir()))
    print(f"{name}: {int(runs):,} inputs, {edges} edges, {found} findings, exit status {status}; see {log}", flush=True)
    return not (status or found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help="the default is all")
    parser.add_argument("--minutes", type=float, default=10, help="for each target")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        search(*options.targets, options.minutes)
    from fuzz_targets import TARGETS

    if not set(options.targets) <= set(TARGETS):
        parser.error(f"the targets are {', '.join(TARGETS)}")
    failed = [name for name in options.targets or TARGETS if not passes(name, options.minutes)]
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
