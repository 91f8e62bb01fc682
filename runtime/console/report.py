"""What `tellask run` and `tellask resume` say at the end, and the exit status."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TextIO

import click

from ...actors.log.addresses import Address
from ...actors.log.failure import Failure
from ...actors.log.result import Result
from ...topology.values import NULL, Json
from ..files.outputs import write_output
from ..run import FINAL
from .options import RunOptions
from .text import inert, output_text, result_json, reused_line, usage_line, wait_line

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
        has_output = result.status == "completed" and not options.is_batch
        if options.output and has_output:
            write_output(options.output, result.output_json)
        if options.as_json:
            click.echo(result_json(result), out)
        elif has_output and not options.output:
            print_output(result.output_json, out)
        print_summary = not options.quiet or result.status != "completed" or failed_records(options, result) > 0
    finally:
        if print_summary:
            click.echo(inert("\n".join(_summary(options, result, seconds))), err)


def note(line: str) -> None:
    """Writes to `sys.stderr` as it is now, since the live tree replaces it."""
    sys.stderr.write(f"{inert(line)}\n")


def print_output(output: Json, out: TextIO) -> None:
    if output != NULL:
        shown = output_text(output)
        click.echo(inert(shown) if out.isatty() else shown, out, color=True)


def failed_records(options: RunOptions, result: Result) -> int:
    return int(result.output["failed"]) if options.is_batch and result.status == "completed" else 0


def exit_status(result: Result) -> int:
    if result.status == "completed":
        return COMPLETED
    stopped_on_request = result.status == "interrupted" and not result.error
    return RESUMABLE if result.status in ("running", "waiting", "paused") or stopped_on_request else FAILED


def _summary(options: RunOptions, result: Result, seconds: float) -> Iterator[str]:
    yield from error_lines(result.error)
    yield from wait_lines(result)
    spent = f", {usage_line(result.usage)}" if result.usage.total_tokens else ""
    if result.reused or options.reuse:
        spent += f", {reused_line(result.reused)}"
    status: str = "asleep" if result.status == "running" else result.status
    failed = failed_records(options, result)
    if options.is_batch and result.status == "completed":
        count = result.output["items"]
        status += f" {count:,} record{'s' * (count != 1)}" + f", of which {failed:,} failed," * bool(failed)
    yield f"{status} after {seconds:.1f} s{spent}; session {result.session}"
    if failed and not options.is_in_memory:
        yield f"To redo them: {options.command('resume', result.session, '--retry-failed')}"
    if result.status == "running" and not (options.is_in_memory or options.is_batch):
        yield "It wakes by itself under `tellask serve` on this store. Otherwise it waits to be resumed."
    can_reopen = result.status == "failed" and Address.of(result.session) is None
    if result.status not in FINAL or can_reopen:
        yield resume_line(options, result)


def error_lines(error: Failure | None) -> Iterator[str]:
    if error:
        yield from [error.traceback.rstrip()] if error.traceback else []
        yield f"error: {error}"


def wait_lines(result: Result) -> Iterator[str]:
    waits = result.waits if result.status in ("waiting", "running") else ()
    yield from map(wait_line, waits[:MAX_WAITS_SHOWN])
    if len(waits) > MAX_WAITS_SHOWN:
        yield f"and {len(waits) - MAX_WAITS_SHOWN:,} more, which --json lists"


def resume_line(options: RunOptions, result: Result) -> str:
    if options.is_in_memory:
        return "The store was in memory, so this run cannot be resumed."
    return f"To go on: {options.command('resume', result.session)}{_answer_hint(result)}"


def _answer_hint(result: Result) -> str:
    if result.status != "waiting":
        return ""
    if approval := next((wait for wait in result.waits if wait.kind == "approval"), None):
        return f" --approve {shlex.quote(approval.id)}"
    if call := next((wait for wait in result.waits if wait.kind == "tool"), None):
        return f" --deny {shlex.quote(call.id)}"
    agents = {wait.agent for wait in result.waits}
    return " --send TEXT" + (f" --to {result.waits[0].agent}" if len(agents) > 1 else "")
