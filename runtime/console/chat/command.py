"""`tellask chat`: each line is a run in one session, or a message to the run that waits for one.

The main thread reads the keyboard and hears Ctrl-C. The system has a loop on another, so that its connections and the
user's deps stay alive for as long as a person thinks.
"""

import asyncio
import io
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FrameType
from typing import NamedTuple

from ....actors.errors import Refused, SessionBusy, UnknownSession
from ....actors.kernel.future import Future
from ....actors.log.result import Result
from ....topology.errors import NotJSON
from ....topology.load.files import load
from ....topology.topology import Topology
from ....topology.values import NULL
from ...run import FINAL, Run
from ...system import System
from ..answers import Answers, ask_for_approvals, read_line
from ..job import Job
from ..report import COMPLETED, FAILED, MAX_WAITS_SHOWN, RESUMABLE, stdout_for_the_result
from ..signals import STOP_SECONDS, in_a_thread, on_signals
from ..text import output_text, wait_line
from .dialogue import Dialogue
from .output import Voice

_TERMINAL_LINE_BYTES = 4095
"""Linux drops the rest of a longer line, and does not say so."""
# Bytes that did not decode, or the zeros of UTF-16.
_GARBLED = re.compile(r"[\x00\udc80-\udcff]")


class _Host(NamedTuple):
    system: System
    loop: asyncio.AbstractEventLoop
    deps: object


def chat(job: Job, session: str | None) -> int:
    """Converse until the input ends, and give the exit status."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        encoding = sys.stdin.encoding if sys.stdin.isatty() else "utf-8-sig"
        sys.stdin.reconfigure(encoding=encoding, errors="surrogateescape")
    with stdout_for_the_result() as out:
        topology = load(job.file)
        with _hosted(job, topology) as host:
            host.system.check(topology, deps=host.deps)
            return _Chat(job, topology, host, session, Voice(out, sys.stderr)).converse()


@contextmanager
def _hosted(job: Job, topology: Topology) -> Iterator[_Host]:
    ready: Future[_Host] = Future()
    leave: Future[None] = Future()
    left: Future[None] = Future()

    async def main() -> None:
        try:
            deps = await job.make_deps()
            async with job.system(topology, create=True) as system:
                ready.resolve(_Host(system, asyncio.get_running_loop(), deps))
                await leave
        except Exception as error:
            (left if ready.done else ready).fail(error)
        else:
            left.resolve()

    threading.Thread(target=lambda: asyncio.run(main()), name="tellask-chat", daemon=True).start()
    host = ready.get()
    try:
        yield host
    finally:
        leave.resolve()
        left.get()


class _Chat:
    def __init__(self, job: Job, topology: Topology, host: _Host, session: str | None, voice: Voice) -> None:
        self._job = job
        self._topology = topology
        self._system, self._loop, self._deps = host
        self._session = session
        self._voice = voice
        self._is_attended = bool(sys.stdin) and sys.stdin.isatty() and sys.stderr.isatty()
        self._last: Result | None = None
        self._live: Run | None = None
        self._interrupts = 0
        self._any_failed = False

    def converse(self) -> int:
        self._open()
        with suppress(EOFError):
            while True:
                try:
                    if not self._go_on():
                        break
                except KeyboardInterrupt:
                    if not self._is_attended:
                        break
                    self._voice.say("")
                    self._give_up()
                except (Refused, SessionBusy, NotJSON) as error:
                    self._any_failed = True
                    self._voice.say(f"error: {error}")
                    self._look()
        self._take_leave()
        if self._unfinished:
            return RESUMABLE
        return FAILED if self._any_failed and not self._is_attended else COMPLETED

    @property
    def _unfinished(self) -> Result | None:
        return self._last if self._last and self._last.run and self._last.status not in FINAL else None

    def _look(self) -> None:
        if self._session is not None:
            with suppress(UnknownSession):
                self._last = self._system.status(self._session).get()

    def _open(self) -> None:
        self._look()
        if self._is_attended:
            self._voice.say(f"Chatting with {self._topology.name}. Ctrl-C cancels a turn, and Ctrl-D leaves.", dim=True)
        if (last := self._unfinished) is None:
            return
        if last.status == "waiting":
            self._voice.note("the last turn is still waiting")
        else:
            self._voice.note(f"going on with the last turn, which is {last.status}")
            self._turn(lambda: self._system.resume(self._topology, last.session, deps=self._deps))

    def _go_on(self) -> bool:
        """Take one step. False if the session needs something that this chat cannot give."""
        if (last := self._unfinished) is None:
            line = self._read("> ")
            self._turn(lambda: self._system.start(self._topology, line, session=self._session, deps=self._deps))
        elif last.status != "waiting":
            return False
        elif any(wait.kind == "approval" for wait in last.waits):
            return self._approve(last)
        else:
            agent = last.waits[0].agent
            self._turn(self._attach, Answers(send=(self._read(f"{agent}> "),), to=agent))
        return True

    def _approve(self, last: Result) -> bool:
        if not self._is_attended:  # A line that was written before the call was shown must not approve it.
            for wait in last.waits[:MAX_WAITS_SHOWN]:
                self._voice.say(wait_line(wait))
            return False
        answers, broke_off = ask_for_approvals(last)
        if broke_off is KeyboardInterrupt:
            self._give_up()
        elif answers:
            self._turn(self._attach, answers)
        return broke_off is not EOFError

    def _read(self, prompt: str) -> str:
        try:
            while sys.stdin:
                if (line := read_line(prompt if self._is_attended else "")).strip():
                    return self._whole(line)
            raise EOFError
        except EOFError:
            if self._is_attended:
                self._voice.say("")
            raise

    def _whole(self, line: str) -> str:
        if not sys.stdin.isatty():
            if _GARBLED.search(line):  # The lines after it would be answered out of their context.
                self._any_failed = True
                self._voice.say("error: standard input is not UTF-8; save it as UTF-8, or convert it with iconv")
                raise EOFError
        elif len(line.encode(sys.stdin.encoding, "replace")) >= _TERMINAL_LINE_BYTES:
            raise Refused(
                f"the terminal cuts a line at {_TERMINAL_LINE_BYTES:,} bytes, so this one was not sent; "
                "pipe it in, or use `tellask run --input-file` with this session"
            )
        elif _GARBLED.search(line):
            raise Refused(f"the line is not valid {sys.stdin.encoding.upper()}, so it was not sent")
        return line

    def _attach(self) -> Run:
        assert self._last is not None
        return self._system.attach(self._topology, self._last.session, run=self._last.run, deps=self._deps)

    def _give_up(self) -> None:
        if self._unfinished:
            self._turn(self._attach, cancel=True)
        else:
            self._voice.note("Ctrl-D leaves")

    def _turn(self, begin: Callable[[], Run], answers: Answers | None = None, *, cancel: bool = False) -> None:
        self._interrupts = int(cancel)
        with on_signals(self._hear_signal, (signal.SIGINT,)):
            turn = asyncio.run_coroutine_threadsafe(self._follow(begin, answers), self._loop)
            while not turn.done():
                # A signal that comes just before a wait begins does not interrupt it, so no wait may be long.
                with suppress(TimeoutError):
                    turn.exception(0.1)
            turn.result()

    async def _follow(self, begin: Callable[[], Run], answers: Answers | None) -> None:
        dialogue = Dialogue()
        self._live = run = begin()
        self._session = run.session
        try:
            if self._interrupts:
                self._cancel()
            elif answers:
                await answers.give(run)
            with run.events(tokens=self._voice.streams, after=self._last.seq if self._last else 0) as subscription:
                async for event in subscription:
                    self._voice.show(dialogue.see(event))
            self._last = result = await run.result()
        finally:
            self._live = None
            self._voice.show(dialogue.finish())
        self._conclude(result, dialogue)

    def _conclude(self, result: Result, dialogue: Dialogue) -> None:
        has_output = result.status == "completed" and result.output_json != NULL
        if result.status in ("completed", "waiting"):
            self._voice.answer(output_text(result) if has_output else None, said=dialogue.has_said(result.output))
            return
        self._any_failed = True
        if error := result.error:
            self._voice.say(f"{error.traceback or ''}error: {error}")
        if result.status != "failed":
            self._voice.note(f"the turn is {result.status}")

    def _hear_signal(self, number: int, frame: FrameType | None) -> None:
        self._interrupts += 1
        self._loop.call_soon_threadsafe(self._cancel)
        if run := self._live:
            in_a_thread(partial(self._if_stuck, run, leave=self._interrupts > 1), after=STOP_SECONDS)

    def _cancel(self) -> None:
        if self._live:
            self._live.cancel()

    def _if_stuck(self, run: Run, *, leave: bool) -> None:
        """A turn cannot be cancelled while the user's code blocks the loop."""
        if self._live is run and not leave:
            self._voice.say("\nCancelling, but an agent's code does not yield. Press Ctrl-C again to leave.")
        elif self._live is run:
            try:
                self._voice.say(f"\n{self._way_back(run.session)}")
            finally:
                os._exit(RESUMABLE)

    def _take_leave(self) -> None:
        if self._last:
            self._voice.say(self._way_back(self._last.session))

    def _way_back(self, session: str) -> str:
        if self._job.is_in_memory:
            return "The store was in memory, so this chat cannot be continued."
        return f"To go on: {self._job.command('chat', session)}"
