"""What `tellask run` and `tellask resume` say at the end, and the exit status."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TextIO

import click

from ...actors.log.result import Result
from ...topology.values import NULL
from ..files.outputs import write_output
from .options import RunOptions
from .text import inert, output_text, result_json, usage_line, wait_line

COMPLETED, FAILED, WRONG_CALL, RESUMABLE = 0, 1, 2, 3

MAX_WAITS_SHOWN = 20


@contextmanager
def stdout_for_the_result() -> Iterator[TextIO]:
    """Gives standard output, and sends what anything else writes there to standard error."""
    out = sys.__stdout__
    if out is None or sys.stdout is not out:  # It is closed, or a host has captured it.
        captured = sys.stdout or sys.stderr
        with redirect_stdout(sys.stderr):
            yield captured
        return
    # The descriptor is for child processes and C code. It is never put back: an abandoned thread may still print.
    out.flush()
    with open(os.dup(1), "w", encoding=out.encoding, errors=out.errors) as private:
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        yield private


def report(options: RunOptions, result: Result, seconds: float, out: TextIO, err: TextIO) -> None:
    print_summary = True  # Also if writing the result fails, as into a closed pipe.
    try:
        if options.output and result.status == "completed":
            write_output(options.output, result.output_json)
        if options.as_json:
            click.echo(result_json(result), out)
        elif result.status == "completed" and result.output_json != NULL and not options.output:
            output = output_text(result)
            click.echo(inert(output) if out.isatty() else output, out, color=True)
        print_summary = not options.quiet or result.status != "completed"
    finally:
        if print_summary:
            click.echo(inert("\n".join(_summary(options, result, seconds))), err)


def exit_status(result: Result) -> int:
    if result.status == "completed":
        return COMPLETED
    stopped_on_request = result.status == "interrupted" and not result.error
    return RESUMABLE if result.status in ("waiting", "paused") or stopped_on_request else FAILED


def _summary(options: RunOptions, result: Result, seconds: float) -> Iterator[str]:
    if error := result.error:
        yield from [error.traceback.rstrip()] if error.traceback else []
        yield f"error: {error}"
    waits = result.waits if result.status == "waiting" else ()
    yield from map(wait_line, waits[:MAX_WAITS_SHOWN])
    if len(waits) > MAX_WAITS_SHOWN:
        yield f"and {len(waits) - MAX_WAITS_SHOWN:,} more, which --json lists"
    spent = f", {usage_line(result.usage)}" if result.usage.total_tokens else ""
    yield f"{result.status} after {seconds:.1f} s{spent}; session {result.session}"
    if result.status in ("completed", "cancelled"):
        return
    if options.is_in_memory:
        yield "The store was in memory, so this run cannot be resumed."
    else:
        yield f"To go on: {options.command('resume', result.session)}{_answer_hint(result)}"


def _answer_hint(result: Result) -> str:
    if result.status != "waiting":
        return ""
    if approval := next((wait for wait in result.waits if wait.kind == "approval"), None):
        return f" --approve {shlex.quote(approval.id)}"
    agents = {wait.agent for wait in result.waits}
    return " --send TEXT" + (f" --to {result.waits[0].agent}" if len(agents) > 1 else "")
