"""A run's progress on standard error: one live line on a terminal, and plain notices anywhere."""

import sys
import time
from typing import Self

from ...actors import events
from ...actors.model import Usage
from .text import one_line, usage_line

MAX_NOTICES = 20
NOTICE_CHARACTERS = 300


class Progress:
    """The line is shown inside a `with` block. The counts carry over from one such block to the next."""

    def __init__(self) -> None:
        self.usage = Usage()
        self._began = time.monotonic()
        self._running: set[str] = set()
        self._failed: dict[str, str] = {}
        """Each branch whose last attempt failed, with the cause."""
        self._tolerant: set[str] = set()
        self._completed = self._notices = 0
        self._latest = ""
        self._line = None
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.live import Live

            # What the user's code prints passes through this console, and must not be taken for markup.
            console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
            self._line = Live(console=console, transient=True, auto_refresh=False)

    def __enter__(self) -> Self:
        if self._line:
            self._line.start()
            self._line.console.show_cursor()  # A process that is killed could not bring it back.
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def stop(self) -> None:
        if self._line:
            self._line.stop()

    def say(self, text: str) -> None:
        """Print a line above the live one. Any thread may call this."""
        sys.stderr.write(f"{text}\n")

    def see(self, event: events.Event, *, news: bool) -> None:
        """Count an event, and if it is `news` rather than the past of a resumed run, report any trouble.

        Only trouble that the run gets past is reported here. The failure that ends it is left to the final report.
        """
        notice = None
        match event:
            case events.AgentStarted():
                self._running.add(event.branch)
                self._latest = event.branch
                if (cause := self._failed.pop(event.branch, None)) and not self._is_tolerated(event.branch):
                    notice = f"attempt {event.attempt}, after {cause}"
            case events.AgentFinished():
                self._running.discard(event.branch)
                self._completed += event.status == "completed"
                if event.error and event.status == "failed":
                    self._failed[event.branch] = event.error.cause if event.error.branch == event.branch else ""
                    notice = f"failed: {event.error.cause}" if self._is_tolerated(event.branch) else None
            case events.RunResumed():
                self._failed = dict.fromkeys(self._failed, "")
            case events.FannedOut(tolerant=True):
                self._tolerant.add(event.branch)
            case events.ModelReplied():
                self.usage += event.usage
                notice = "the reply was cut off by the token limit" if event.finish == "length" else None
            case events.Summarized():
                self.usage += event.usage
            case events.ModelFailed():
                self.usage += event.usage
                notice = f"retrying: {event.error.message}" if event.retrying else None
        if notice and news and self._notices <= MAX_NOTICES:
            self._notices += 1
            more = self._notices > MAX_NOTICES
            self.say("(more in `tellask log`)" if more else f"{event.branch}: {one_line(notice, NOTICE_CHARACTERS)}")

    def draw(self) -> None:
        if self._line:
            parts = [f"{self._completed:,} done", f"{len(self._running):,} running"]
            parts += [f"{len(self._failed):,} failed"] if self._failed else []
            parts += [usage_line(self.usage)] if self.usage.total_tokens else []
            line = f"{time.monotonic() - self._began:5.1f}s  {', '.join(parts)}  {self._latest}"
            # A line that wrapped could not be erased. The margin leaves room for the terminal's echo of Ctrl-C.
            self._line.update(line[: self._line.console.width - 3], refresh=True)

    def _is_tolerated(self, branch: str) -> bool:
        return branch.rpartition("/")[0] in self._tolerant
