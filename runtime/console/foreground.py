"""Sees one run through on behalf of `tellask run` and `tellask resume`: signals, progress and approvals."""

import asyncio
import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from types import FrameType
from typing import TextIO

from ...actors.errors import SystemClosed
from ...actors.kernel.future import Future
from ...actors.log.result import Result
from ...topology.load.files import load
from ...topology.topology import Topology
from ..run import Run
from ..system import System
from .answers import Answers, ask_for_approvals
from .job import Job
from .progress.display import ProgressDisplay
from .report import RESUMABLE, exit_status, report, stdout_for_the_result
from .signals import STOP_SECONDS, in_a_thread, on_signals

DRAW_SECONDS = 0.1

Begin = Callable[[System, Topology, object], Awaitable[tuple[Run, Answers, int]]]
"""Starts or resumes the run with these deps. Also gives its first answers, and the seq after which events are news."""


def start(job: Job, input: object, session: str | None, request_id: str | None) -> int:
    """Run until it stops, report, and give the exit status."""

    async def begin(system: System, topology: Topology, deps: object) -> tuple[Run, Answers, int]:
        return system.start(topology, input, session=session, deps=deps, request_id=request_id), Answers(), 0

    return _see_through(job, begin, create=True)


def resume(job: Job, session: str, answers: Answers, retry_failed: bool) -> int:
    """As `start`. If an answer is wrong, the run stays as it was.

    A run that is live in another process gets the answers there, and is followed from here.
    """

    async def begin(system: System, topology: Topology, deps: object) -> tuple[Run, Answers, int]:
        last = await system.status(session)
        checked = await answers.checked(system, topology, last)
        if checked and last.status == "running" and not retry_failed:
            return system.attach(topology, session, run=last.run, deps=deps), checked, last.seq
        return system.resume(topology, session, deps=deps, retry_failed=retry_failed), checked, last.seq

    return _see_through(job, begin, create=False)


def _see_through(job: Job, begin: Begin, *, create: bool) -> int:
    # The handlers outlast the loop, whose shutdown waits for threads that the user's code may have left blocked.
    with stdout_for_the_result() as out, ExitStack() as handlers:
        topology = load(job.file)

        async def main() -> int:
            deps = await job.make_deps()
            async with job.system(topology, create=create) as system:
                run, answers, after = await begin(system, topology, deps)
                foreground = _Foreground(job, system, run, out)
                handlers.enter_context(on_signals(foreground.hear_signal))
                result = await foreground.attend(answers, after)
            return foreground.conclude(result)

        return asyncio.run(main())


class _Foreground:
    def __init__(self, job: Job, system: System, run: Run, out: TextIO) -> None:
        self._job = job
        self._system = system
        self._run = run
        self._out, self._err = out, sys.stderr
        self._began = time.monotonic()
        self._progress = ProgressDisplay(quiet=job.quiet)
        self._signals = 0
        self._reports: dict[None, Future[None]] = {}
        self._status: int | None = None

    async def attend(self, answers: Answers, resumed_at: int) -> Result:
        """Follow the run until it stops, and wake it again for as long as a person at the terminal answers it."""
        may_ask = not self._job.as_json and bool(sys.stdin) and sys.stdin.isatty() and self._err.isatty()
        seen = 0
        while True:
            await answers.give(self._run)
            result = await self._follow(seen, resumed_at)
            if result.status != "waiting" or self._signals or not may_ask:
                return result
            # The run holds no actors, so nothing minds that the loop is blocked.
            with on_signals(signal.default_int_handler):
                answers, broke_off = ask_for_approvals(result)
            if not answers:
                return result
            seen, may_ask = result.seq, not broke_off

    def conclude(self, result: Result) -> int:
        """Report once, whether the loop gets here first or the timer of a second signal."""
        mine: Future[None] = Future()
        if (first := self._reports.setdefault(None, mine)) is mine:
            self._status = exit_status(result)
            try:
                report(self._job, result, time.monotonic() - self._began, self._out, self._err)
            finally:
                mine.resolve()
        first.get()
        assert self._status is not None
        return self._status

    def hear_signal(self, number: int, frame: FrameType | None) -> None:
        # This may interrupt any code at all, so it leaves the system and the streams to other threads.
        self._signals += 1
        if self._signals == 1 and self._status is None:
            in_a_thread(self._pause)
        else:
            in_a_thread(self._system.close)
            in_a_thread(self._leave, after=STOP_SECONDS)

    async def _follow(self, seen: int, resumed_at: int) -> Result:
        stop = self._run.result()
        if self._job.quiet:
            while not stop.done:  # A signal that comes just before a wait begins does not interrupt it.
                with suppress(TimeoutError):
                    async with asyncio.timeout(DRAW_SECONDS):
                        await stop
            return stop.get()
        with self._progress as progress:

            async def draw() -> None:
                while True:
                    progress.draw()
                    await asyncio.sleep(DRAW_SECONDS)

            painter = asyncio.create_task(draw())
            try:
                with suppress(SystemClosed), self._run.events(after=seen) as subscription:
                    while page := await subscription.page():
                        progress.add(page, resumed_at)
                return await stop
            finally:
                painter.cancel()

    def _pause(self) -> None:
        with suppress(SystemClosed):
            self._run.pause()
        self._progress.print("Pausing: calls in flight will finish first. Press Ctrl-C again to stop at once.")

    def _leave(self) -> None:
        """The loop is blocked, so all that is known of the run is what its progress has counted."""
        try:
            self._progress.stop()
            self.conclude(Result(session=self._run.session, run=None, status="interrupted", usage=self._progress.usage))
        finally:
            os._exit(RESUMABLE if self._status is None else self._status)
