"""Sees one run through on behalf of `tellask run` and `tellask resume`: signals, progress, approvals and the report."""

import asyncio
import getpass
import inspect
import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import click
from msgspec import Struct
from msgspec.structs import replace

from ...actors.errors import Refused, SystemClosed
from ...actors.failure import Failure
from ...actors.result import Result
from ...topology.imports import resolve
from ...topology.loading import load
from ...topology.specs import LLM
from ...topology.topology import Topology
from ..models.binding import ModelChoice, redirect
from ..run import Run
from ..stores import open_store
from ..system import System, default_store
from .progress import Progress
from .text import inert, output_text, result_json, usage_line, wait_line

COMPLETED, FAILED, WRONG_CALL, RESUMABLE = 0, 1, 2, 3

DRAW_SECONDS = 0.1
STOP_SECONDS = 2.0
"""After a second Ctrl-C, how long the run gets to stop tidily. The log needs no tidy stop."""
MAX_WAITS_SHOWN = 20


class Job(Struct, frozen=True, kw_only=True):
    """The options that `run` and `resume` share."""

    file: str
    store: str | None
    model: str | None
    base_url: str | None
    deps: str | None
    as_json: bool

    def resume_command(self, session: str) -> str:
        options = {"--store": self.store, "--model": self.model, "--base-url": self.base_url, "--deps": self.deps}
        given = [word for option, value in options.items() if value for word in (option, value)]
        return shlex.join(["tellask", "resume", self.file, "--session", session, *given])


Begin = Callable[[System, Topology, object], Awaitable[tuple[Run, int]]]
"""Starts or resumes the run with these deps. Also gives the seq after which its events are news."""


def see_through(job: Job, begin: Begin, *, create: bool) -> int:
    """Run until it stops, report, and give the exit status."""
    topology = load(job.file)
    models = _models(job, topology)
    began = time.monotonic()

    async def main() -> Result:
        deps = await _make_deps(job)
        store = open_store(job.store or default_store(), create=create)
        try:
            async with System(store, models) as system:
                run, after = await begin(system, topology, deps)
                while True:
                    with _pausing_on_signals(job, system, run):
                        result, after = await _follow(run, after)
                    if job.as_json or system.closed or not await _ask_for_approvals(run, result):
                        return result
        finally:
            store.close()

    return _report(job, asyncio.run(main()), time.monotonic() - began)


def user_name() -> str | None:
    with suppress(OSError, KeyError):
        return getpass.getuser()
    return None


def _models(job: Job, topology: Topology) -> dict[str, ModelChoice]:
    """`--model` and `--base-url` apply to every model that an agent uses."""
    used = {agent.model for agent in topology.agents.values() if isinstance(agent, LLM)}
    if job.model:
        return {name: redirect(topology.models.get(name), job.model, job.base_url) for name in used or {"default"}}
    if job.base_url:
        return {name: replace(spec, base_url=job.base_url) for name, spec in topology.models.items()}
    return {}


async def _make_deps(job: Job) -> object:
    if job.deps is None:
        return None
    factory = resolve(job.deps, Path(job.file).resolve().parent)
    if not callable(factory):
        raise Refused(f"--deps needs a function that takes no arguments, and {job.deps} is not one")
    try:
        deps = factory()
        return await deps if inspect.isawaitable(deps) else deps
    except Exception as error:
        failure = Failure.of(error)
        raise Refused(f"--deps {job.deps} failed:\n{failure.traceback or failure.cause}".rstrip()) from None


async def _follow(run: Run, news_after: int) -> tuple[Result, int]:
    stop = run.result()
    with Progress() as progress:

        async def draw() -> None:
            while True:
                progress.draw()
                await asyncio.sleep(DRAW_SECONDS)

        painter = asyncio.create_task(draw())
        try:
            with suppress(SystemClosed):
                async for event in run.events():
                    progress.see(event, news=event.seq > news_after)
            result = await stop
        finally:
            painter.cancel()
    return result, result.seq


@contextmanager
def _pausing_on_signals(job: Job, system: System, run: Run) -> Iterator[None]:
    """Handlers of Python's own, not the loop's, so that they run even while the user's code blocks the loop."""
    heard = 0

    def say(text: str) -> None:
        os.write(2, f"\n{text}\n".encode(errors="replace"))  # A handler may interrupt a write to sys.stderr.

    def leave() -> None:
        say(f"Stopped. To go on: {job.resume_command(run.session)}")
        os._exit(RESUMABLE)

    def on_signal(number: int, frame: object) -> None:
        nonlocal heard
        heard += 1
        if heard == 1:
            say("Pausing: calls in flight will finish first. Press Ctrl-C again to stop at once.")
            # From another thread, since only that wakes a loop which is waiting for I/O.
            threading.Thread(target=run.pause, daemon=True).start()
        else:
            threading.Thread(target=system.close, daemon=True).start()
            deadline = threading.Timer(STOP_SECONDS, leave)
            deadline.daemon = True
            deadline.start()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, on_signal) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


async def _ask_for_approvals(run: Run, result: Result) -> bool:
    """On a terminal, ask about each call that waits. Whether any was answered."""
    if result.status != "waiting" or not (sys.stdin.isatty() and sys.stderr.isatty()):
        return False
    answers: list[tuple[str, str | None]] = []
    # The run holds no actors, so nothing minds that the loop is blocked. Ctrl-C leaves the rest waiting.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with suppress(click.Abort):
        for wait in result.waits:
            if wait.kind == "approval":
                click.echo(wait_line(wait), err=True)
                approved = click.confirm("Approve?", default=None, err=True)
                answers.append((wait.id, None if approved else click.prompt("Why not", default="", err=True)))
    signal.signal(signal.SIGINT, before)
    by = user_name()
    for future in [run.approve(id, by) if why is None else run.deny(id, why or None, by) for id, why in answers]:
        await future
    return bool(answers)


def _report(job: Job, result: Result, seconds: float) -> int:
    if job.as_json:
        click.echo(result_json(result))
    elif result.status == "completed" and result.output is not None:
        output = output_text(result)
        click.echo(inert(output) if sys.stdout.isatty() else output, color=True)
    lines = []
    if error := result.error:
        lines += [error.traceback.rstrip()] if error.traceback else []
        lines.append(f"error: {error}")
    if result.status == "waiting":
        lines += [wait_line(wait) for wait in result.waits[:MAX_WAITS_SHOWN]]
        lines += [f"and {more:,} more"] if (more := len(result.waits[MAX_WAITS_SHOWN:])) else []
    spent = f", {usage_line(result.usage)}" if result.usage.total_tokens else ""
    lines.append(f"{result.status} after {seconds:.1f} s{spent}; session {result.session}")
    if result.status not in ("completed", "cancelled"):
        lines.append(f"To go on: {job.resume_command(result.session)}{_answer_hint(result)}")
    click.echo(inert("\n".join(lines)), err=True)
    if result.status == "completed":
        return COMPLETED
    return (
        RESUMABLE
        if result.status in ("waiting", "paused") or (result.status == "interrupted" and not error)
        else FAILED
    )


def _answer_hint(result: Result) -> str:
    if result.status != "waiting":
        return ""
    approval = next((wait for wait in result.waits if wait.kind == "approval"), None)
    return f" --approve {approval.id}" if approval else " --send TEXT"
