"""A run's progress on standard error: one live line on a terminal, and plain notices anywhere."""

import sys
import time
from typing import Self

from ...actors import events
from ...actors.model import Usage
from .text import one_line, usage_line

MAX_NOTICES = 20


class Progress:
    def __init__(self) -> None:
        self._began = time.monotonic()
        self._status: dict[str, str] = {}
        """The branches that have not completed."""
        self._completed = self._notices = 0
        self._usage = Usage()
        self._latest = ""
        self._line = None
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.live import Live

            self._line = Live(
                console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=sys.stdout.isatty()
            )

    def __enter__(self) -> Self:
        if self._line:
            self._line.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._line:
            self._line.stop()

    def see(self, event: events.Event, *, news: bool) -> None:
        """Count an event, and if it is `news` rather than the past of a resumed run, report any trouble."""
        notice = None
        match event:
            case events.AgentStarted():
                self._status[event.branch] = "running"
                self._latest = event.branch
            case events.AgentFinished(status="completed"):
                self._status.pop(event.branch, None)
                self._completed += 1
            case events.AgentFinished():
                self._status[event.branch] = event.status
                if event.error and event.error.branch == event.branch and "/" in event.branch:
                    notice = f"failed: {event.error.cause}"
            case events.ModelReplied():
                self._usage += event.usage
                notice = "the reply was cut off by the token limit" if event.finish == "length" else None
            case events.ModelFailed():
                self._usage += event.usage
                notice = f"retrying: {event.error.message}" if event.retrying else None
        if notice and news and self._notices <= MAX_NOTICES:
            self._notices += 1
            more = self._notices > MAX_NOTICES
            print("(more in `tellask log`)" if more else f"{event.branch}: {one_line(notice, 300)}", file=sys.stderr)

    def draw(self) -> None:
        if self._line:
            from rich.text import Text

            statuses = list(self._status.values())
            parts = [f"{self._completed:,} done", f"{statuses.count('running'):,} running"]
            parts += [f"{failed:,} failed"] if (failed := statuses.count("failed")) else []
            parts += [usage_line(self._usage)] if self._usage.total_tokens else []
            line = f"{time.monotonic() - self._began:5.1f}s  {', '.join(parts)}  "
            self._line.update(
                Text.assemble(line, (self._latest, "dim"), no_wrap=True, overflow="ellipsis"), refresh=True
            )
