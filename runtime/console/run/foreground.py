"""Follows one run until it stops, with signals, progress and approvals."""

import asyncio
import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from types import FrameType
from typing import NamedTuple, TextIO

import pykka
from msgspec.structs import replace

from ....actors.errors import SystemClosed
from ....actors.kernel.future import Future
from ....actors.log.folds.run import RunRecord
from ....actors.log.result import Result
from ....topology.errors import TellaskError
from ....topology.topology import Topology
from ...batches.output_file import OutputFile
from ...run import Run
from ...system import System
from ..answers import Answers, ask_for_approvals
from ..entities import failed_tells
from ..options import RunOptions
from ..progress.display import MAX_NOTICES, ProgressDisplay
from ..report import FAILED, RESUMABLE, exit_status, failed_records, report, stdout_for_the_result
from ..signals import GRACE_SECONDS, STOP_SECONDS, STOPPING, in_a_thread, interruptibly, on_signals
from ..text import inert
from .evaluation import EvaluationOutput

DRAW_SECONDS = 0.1
INFO_TIMEOUT_SECONDS = 0.3


class StartedRun(NamedTuple):
    run: Run
    topology: Topology
    output: OutputFile | EvaluationOutput | None
    """Where a batch or an evaluation writes its results. None for a plain run."""
    answers: Answers = Answers()
    after: int = 0
    """The last seq that was logged before this command."""
    record: RunRecord | None = None
    """The run's record up to that seq, if it has a checkpoint. The display starts from it, and skips the log."""


Begin = Callable[[System, Topology, object, TextIO], Awaitable[StartedRun]]
"""Starts or resumes the run with these deps, and with this stream for its output."""


def run_in_foreground(options: RunOptions, read_file: Callable[[], Topology], begin: Begin, *, create: bool) -> int:
    # The signal handlers outlast the loop, whose shutdown waits for threads that the user's code may have left blocked.
    with stdout_for_the_result() as out, ExitStack() as handlers:
        topology = read_file()

        async def main() -> int:
            deps = await options.make_deps()
            async with options.system(topology, create=create) as system:
                started = await begin(system, topology, deps, out)
                foreground = _Foreground(options, system, started, out)
                handlers.enter_context(on_signals(foreground.on_signal))
                result = await foreground.follow_until_stopped(started.answers, started.after)
                await foreground.finish_output(result)
                await foreground.wait_for_entities(result, started.after)
                await foreground.finish_closing()
            return foreground.report_once(result)

        return asyncio.run(main())


class _Foreground:
    def __init__(self, options: RunOptions, system: System, started: StartedRun, out: TextIO) -> None:
        self._options = replace(options, is_batch=started.output is not None)
        self._topology, self._output = started.topology, started.output
        self._system = system
        self._run = started.run
        self._out, self._err = out, sys.stderr
        self._began = time.monotonic()
        self._progress = ProgressDisplay(quiet=options.quiet)
        self._shown_from = started.after if started.record else 0
        if started.record:
            self._progress.counts.start_from(started.record)
        self._signals = 0
        self._stopped: Result | None = None
        """The run's result, while only its messages are waited for."""
        self._first_report: dict[None, Future[None]] = {}
        self._status: int | None = None

    async def follow_until_stopped(self, answers: Answers, resumed_at: int) -> Result:
        """Follow the run until it stops, and wake it again for as long as a person at the terminal answers it."""
        may_ask = not self._options.as_json and bool(sys.stdin) and sys.stdin.isatty() and self._err.isatty()
        after_seq = self._shown_from
        while True:
            await answers.give(self._run)
            result = await self._follow(after_seq, resumed_at)
            if result.status != "waiting" or self._signals or not may_ask:
                return result
            if self._topology.entities:
                with suppress(SystemClosed):
                    await interruptibly(self._system.idle())
            if self._signals:
                return result
            # Nothing is at work, so it is safe to block the loop here.
            with on_signals(signal.default_int_handler):
                answers, interruption = ask_for_approvals(result, self._topology)
            if not answers:
                return result
            after_seq, may_ask = result.seq, not interruption

    async def finish_output(self, result: Result) -> None:
        """An error ends the command before its summary, so it must name the session that has the results."""
        try:
            if self._output:
                await asyncio.to_thread(self._output.finish, result)
        except OSError as error:
            if isinstance(error, BrokenPipeError) or self._options.is_in_memory:
                raise
            command = self._options.command("resume", result.session)
            raise OSError(f"{error}. The log has the results; to write them: {command}") from None

    async def wait_for_entities(self, result: Result, after_seq: int) -> None:
        """Let the messages that are due be handled, and name those of the run's own tells that have failed."""
        if self._signals or result.status == "interrupted" or not self._topology.entities:
            return
        self._stopped = result
        with suppress(SystemClosed):
            await interruptibly(self._system.idle())
            for message in (await failed_tells(self._system, self._topology, result, after_seq))[:MAX_NOTICES]:
                self._progress.print(inert(f"warning: {message.entity}/{message.key} failed: {message.error}"))

    async def finish_closing(self) -> None:
        """After a signal, entities' calls in flight finish too. Leaving the system's block would cut them off."""
        if self._signals:
            await interruptibly(self._system.close(GRACE_SECONDS))

    def report_once(self, result: Result) -> int:
        """Returns the exit status. The loop and a second signal's timer may both call this; only the first prints."""
        mine: Future[None] = Future()  # `setdefault` is atomic, so exactly one caller stores its future.
        if (first := self._first_report.setdefault(None, mine)) is mine:
            output, seconds, self._status = self._output, time.monotonic() - self._began, FAILED
            try:
                if isinstance(output, EvaluationOutput) and output.evaluation:
                    self._status = output.report(output.evaluation, seconds, self._out, self._err)
                else:
                    self._status = FAILED if failed_records(self._options, result) else exit_status(result)
                    report(self._options, result, seconds, self._out, self._err)
            finally:
                mine.resolve()
        first.get()
        assert self._status is not None
        return self._status

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        # A signal handler may interrupt a write or a call to the system, so it starts threads to make its own.
        self._signals += 1
        if self._signals == 1 and self._status is None:
            in_a_thread(self._pause)
        else:
            in_a_thread(self._system.close)
            in_a_thread(self._force_exit, after=STOP_SECONDS)

    async def _follow(self, after_seq: int, resumed_at: int) -> Result:
        stop = self._run.result()
        with self._progress as progress:
            drawing = asyncio.create_task(self._keep_drawing())
            try:
                if not self._options.quiet:
                    with suppress(SystemClosed), self._run.events(after=after_seq) as subscription:
                        while page := await subscription.page():
                            progress.add(page, resumed_at)
                return await stop
            finally:
                drawing.cancel()

    async def _keep_drawing(self) -> None:
        """Also runs when quiet, to wake the loop: a signal that comes just before a wait does not interrupt it."""
        while True:
            self._progress.draw()
            await asyncio.sleep(DRAW_SECONDS)

    def _pause(self) -> None:
        if self._stopped or self._sleeps():  # A paused run would no longer wake by itself.
            self._system.close(GRACE_SECONDS)
            self._progress.print(STOPPING)
            return
        with suppress(SystemClosed):
            self._run.pause()
        self._progress.print("Pausing: calls in flight will finish first. Press Ctrl-C again to stop at once.")

    def _sleeps(self) -> bool:
        """The user's code may block the loop, in which case the run is not asleep."""
        with suppress(TellaskError, pykka.Timeout):
            return (info := self._system.info(self._run.session).get(INFO_TIMEOUT_SECONDS)) is not None and info.asleep
        return False

    def _force_exit(self) -> None:
        """The loop is blocked, so all that is known of the run is what its progress has counted."""
        try:
            self._progress.stop()
            usage = self._progress.counts.projection.usage
            cut_off = Result(session=self._run.session, run=None, status="interrupted", usage=usage)
            self.report_once(self._stopped or cut_off)
        finally:
            os._exit(RESUMABLE if self._status is None else self._status)
