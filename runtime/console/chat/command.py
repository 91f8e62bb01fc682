"""`tellask chat`: each line is a run in one session, or a message to the run that waits for one.

The main thread reads the keyboard and handles Ctrl-C. The system has a loop on another, so that its connections and the
user's deps stay alive for as long as a person thinks.
"""

import asyncio
import io
import os
import re
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType

from ....actors.errors import Refused, SessionBusy, UnknownSession
from ....actors.kernel.future import Future
from ....actors.log.result import Result
from ....topology.errors import NotJSON
from ....topology.topology import Topology
from ....topology.values import NULL
from ...run import FINAL, Run
from ...system import System
from ..answers import Answers, ask_for_approvals, read_line
from ..options import RunOptions
from ..report import COMPLETED, FAILED, MAX_WAITS_SHOWN, RESUMABLE, stdout_for_the_result
from ..signals import STOP_SECONDS, in_a_thread, on_signals
from ..text import output_text, wait_line
from .output import ChatOutput
from .transcript import Transcript

_TERMINAL_LINE_BYTES = 4095
"""Linux drops the rest of a longer line, and does not say so."""
# Bytes that did not decode, or the NULs of UTF-16 text that was read as UTF-8.
_GARBLED = re.compile(r"[\x00\udc80-\udcff]")


def run_chat(options: RunOptions, session: str | None) -> int:
    """Converse until the input ends, and give the exit status."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        encoding = sys.stdin.encoding if sys.stdin.isatty() else "utf-8-sig"
        sys.stdin.reconfigure(encoding=encoding, errors="surrogateescape")
    ready: Future[_Chat] = Future()
    ended: Future[None] = Future()
    closed: Future[None] = Future()

    async def host_system(topology: Topology, output: ChatOutput) -> None:
        try:
            deps = await options.make_deps()
            async with options.system(topology, create=True) as system:
                system.check(topology, deps=deps)
                system._hosting.deliver(topology, deps)
                ready.resolve(_Chat(options, topology, system, deps, output))
                await ended
        except Exception as error:
            (closed if ready.done else ready).fail(error)
        else:
            closed.resolve()

    with stdout_for_the_result() as out:
        hosting = host_system(options.load_with_root(), ChatOutput(out, sys.stderr))
        threading.Thread(target=asyncio.run, args=(hosting,), name="tellask-chat", daemon=True).start()
        chat = ready.get()
        try:
            return chat.converse(session)
        finally:
            ended.resolve()
            closed.get()


class _Chat:
    def __init__(
        self, options: RunOptions, topology: Topology, system: System, deps: object, output: ChatOutput
    ) -> None:
        self._options = options
        self._topology = topology
        self._system, self._loop, self._deps = system, asyncio.get_running_loop(), deps
        self._session: str | None = None
        self._output = output
        self._is_interactive = bool(sys.stdin) and sys.stdin.isatty() and sys.stderr.isatty()
        self._last: Result | None = None
        self._live: Run | None = None
        self._interrupts = 0
        self._any_failed = False

    def converse(self, session: str | None) -> int:
        self._session = session
        self._greet_and_resume()
        with suppress(EOFError):
            while True:
                try:
                    if not self._step():
                        break
                except KeyboardInterrupt:
                    if not self._is_interactive:
                        break
                    self._output.print("")
                    self._cancel_turn()
                except (Refused, SessionBusy, NotJSON) as error:
                    self._any_failed = True
                    self._output.print(f"error: {error}")
                    self._refresh_status()
        if self._topology.entities:
            with suppress(KeyboardInterrupt):
                self._system.idle().get()
        if self._last:
            self._output.print(self._resume_hint(self._last.session))
        if self._unfinished:
            return RESUMABLE
        return FAILED if self._any_failed and not self._is_interactive else COMPLETED

    @property
    def _unfinished(self) -> Result | None:
        return self._last if self._last and self._last.run and self._last.status not in FINAL else None

    def _refresh_status(self) -> None:
        if self._session is not None:
            with suppress(UnknownSession):
                self._last = self._system.status(self._session).get()

    def _greet_and_resume(self) -> None:
        self._refresh_status()
        if self._is_interactive:
            greeting = f"Chatting with {self._topology.name}. Ctrl-C cancels a turn, and Ctrl-D leaves."
            self._output.print(greeting, dim=True)
        if (last := self._unfinished) is None:
            return
        if last.status == "waiting":
            self._output.note("the last turn is still waiting")
        else:
            self._output.note(f"going on with the last turn, which is {last.status}")
            self._turn(lambda: self._system.resume(self._topology, last.session, deps=self._deps))

    def _step(self) -> bool:
        """Read one line or decision, and act on it. False if the session needs something that this chat cannot give."""
        if (last := self._unfinished) is None:
            line = self._read("> ")
            self._turn(lambda: self._system.start(self._topology, line, session=self._session, deps=self._deps))
        elif last.status != "waiting" or any(wait.kind == "tool" for wait in last.waits):
            return False
        elif any(wait.kind == "approval" for wait in last.waits):
            return self._approve(last)
        else:
            agent = last.waits[0].agent
            self._turn(self._attach, Answers(send=(self._read(f"{agent}> "),), to=agent))
        return True

    def _approve(self, last: Result) -> bool:
        if not self._is_interactive:  # A line that was written before the call was shown must not approve it.
            for wait in last.waits[:MAX_WAITS_SHOWN]:
                self._output.print(wait_line(wait))
            return False
        answers, interruption = ask_for_approvals(last, self._topology)
        if interruption is KeyboardInterrupt:
            self._cancel_turn()
        elif answers:
            self._turn(self._attach, answers)
        return interruption is not EOFError

    def _read(self, prompt: str) -> str:
        try:
            while sys.stdin:
                if (line := read_line(prompt if self._is_interactive else "")).strip():
                    return self._checked_line(line)
            raise EOFError
        except EOFError:
            if self._is_interactive:
                self._output.print("")
            raise

    def _checked_line(self, line: str) -> str:
        if not sys.stdin.isatty():
            if _GARBLED.search(line):  # Stop, since later lines may depend on this one.
                self._any_failed = True
                self._output.print("error: standard input is not UTF-8; save it as UTF-8, or convert it with iconv")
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

    def _cancel_turn(self) -> None:
        if self._unfinished:
            self._turn(self._attach, cancel=True)
        else:
            self._output.note("Ctrl-D leaves")

    def _turn(self, begin: Callable[[], Run], answers: Answers | None = None, *, cancel: bool = False) -> None:
        self._interrupts = int(cancel)
        with on_signals(self._on_signal, (signal.SIGINT,)):
            turn = asyncio.run_coroutine_threadsafe(self._follow(begin, answers), self._loop)
            while not turn.done():
                # A signal that comes just before a wait begins does not interrupt it, so no wait may be long.
                with suppress(TimeoutError):
                    turn.exception(0.1)
            turn.result()

    async def _follow(self, begin: Callable[[], Run], answers: Answers | None) -> None:
        transcript = Transcript()
        self._live = run = begin()
        self._session = run.session
        try:
            if self._interrupts:
                self._cancel()
            elif answers:
                await answers.give(run)
            with run.events(tokens=self._output.streams, after=self._last.seq if self._last else 0) as subscription:
                async for event in subscription:
                    self._output.show(transcript.add(event))
            self._last = result = await run.result()
        finally:
            self._live = None
            self._output.show(transcript.finish())
        self._show_result(result, transcript)

    def _show_result(self, result: Result, transcript: Transcript) -> None:
        has_output = result.status == "completed" and result.output_json != NULL
        if result.status in ("completed", "waiting"):
            answer = output_text(result.output_json) if has_output else None
            self._output.answer(answer, already_shown=transcript.has_shown(result.output))
            return
        self._any_failed = True
        if error := result.error:
            self._output.print(f"{error.traceback or ''}error: {error}")
        if result.status != "failed":
            self._output.note(f"the turn is {result.status}")

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._interrupts += 1
        self._loop.call_soon_threadsafe(self._cancel)
        if run := self._live:
            in_a_thread(partial(self._warn_or_exit_if_stuck, run, leave=self._interrupts > 1), after=STOP_SECONDS)

    def _cancel(self) -> None:
        if self._live:
            self._live.cancel()

    def _warn_or_exit_if_stuck(self, run: Run, *, leave: bool) -> None:
        """A turn cannot be cancelled while the user's code blocks the loop."""
        if self._live is run and not leave:
            self._output.print("\nCancelling, but an agent's code does not yield. Press Ctrl-C again to leave.")
        elif self._live is run:
            try:
                self._output.print(f"\n{self._resume_hint(run.session)}")
            finally:
                os._exit(RESUMABLE)

    def _resume_hint(self, session: str) -> str:
        if self._options.is_in_memory:
            return "The store was in memory, so this chat cannot be continued."
        return f"To go on: {self._options.command('chat', session)}"
