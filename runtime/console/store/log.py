"""`tellask log`: selects a session's events, and prints them in columns, one a line."""

import re
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import get_args

import click

from ....actors.errors import Refused
from ....actors.log import events
from ....actors.log.folds.projection import Projection, Update
from ....topology.wording import closest, excerpt
from ..event_text import event_detail
from ..terminal import has_colour, size_of
from ..text import DETAIL_CHARACTERS, duration, json_line, local_time, one_line, usage_line
from .sessions import named_or_latest, open_existing, read_pages

MAX_BRANCH_COLUMN = 40
MIN_DETAIL_COLUMN = 24

_KINDS: dict[str, type[events.Event]] = {kind.__struct_config__.tag: kind for kind in get_args(events.Logged)}
_CODES = {"bold": 1, "dim": 2, "red": 31, "yellow": 33, "blue": 34, "magenta": 35, "cyan": 36}
_COLOURS = {"agent": "blue", "model": "magenta", "tool": "cyan", "step": "cyan", "approval": "yellow"}
_COLOURS |= {"woken": "yellow", "discarded": "yellow", "entity": "cyan", "unscheduled": "cyan"}


class Selection:
    """An event must be in or under one of the branches, and of one of the kinds. With none given, any will do."""

    def __init__(self, branches: Sequence[str] = (), kinds: Sequence[str] = ()) -> None:
        paths = "|".join(_pattern(branch.strip("/")) for branch in branches)
        self._branches = re.compile(f"(?:{paths})(?:/|$)") if branches else None
        self.has_branches = bool(branches)
        self._kinds = {found for kind in kinds for found in _kinds_named(kind)}

    def __contains__(self, event: events.Event) -> bool:
        if self._kinds and type(event) not in self._kinds:
            return False
        return self.has_branch(event.branch)

    def has_branch(self, path: str) -> bool:
        return self._branches is None or self._branches.match(path) is not None


def _pattern(text: str) -> str:
    """Only `*` is special: brackets are part of a branch's name."""
    return ".*".join(map(re.escape, re.split(r"\*+", text)))


def _kinds_named(word: str) -> Iterable[type[events.Event]]:
    name = word.lower().replace("-", "_")
    if found := [kind for tag, kind in _KINDS.items() if re.fullmatch(_pattern(name), tag)]:
        return found
    if name in ("token", "reasoning_token"):
        raise Refused("tokens are never logged; the whole text is in the kind 'model_replied'")
    guess = f"{name}_*" if any(tag.startswith(f"{name}_") for tag in _KINDS) else closest(name, _KINDS)
    hint = f"did you mean {guess!r}?" if guess else f"the kinds are {', '.join(sorted(_KINDS))}"
    raise Refused(f"there is no kind of event {excerpt(word)}; {hint}")


def print_log(store: str | None, session: str | None, selection: Selection, *, follow: bool, as_json: bool) -> None:
    out, printed = sys.stdout, False
    with open_existing(store) as system, suppress(KeyboardInterrupt):
        session = named_or_latest(system, session)
        known = info.events if (info := system.info(session).get()) else 0
        if info and info.trimmed:
            click.echo(f"the first {info.trimmed:,} events have been trimmed", err=True)
        formatter = LogFormatter(
            selection, known, columns=size_of(out)[0] if out.isatty() else None, colour=has_colour(out)
        )
        for page in read_pages(system, session, follow=follow):
            lines = [json_line(event) for event in page if event in selection] if as_json else formatter.lines(page)
            if lines:
                out.write("\n".join(lines) + "\n")
                out.flush()
                printed = True
        if not printed:
            advice = "; a branch is a whole path, such as 'main/review[3]' or '*/review[*]'"
            click.echo(f"no event matches{advice if selection.has_branches else ''}", err=True)


class LogFormatter:
    """Takes every event, so that a duration is right even if the event that began it is not selected."""

    def __init__(self, selection: Selection, count: int, *, columns: int | None, colour: bool) -> None:
        """`columns` is a terminal's width. Without it, as for a pipe, runs get no headings."""
        self._selection = selection
        self._columns = columns
        self._colour = colour
        self._seq_column = max(3, len(str(count)))
        self._branch_column = 1
        self._projection = Projection()
        self._runs = 0
        self._run_shown: str | None = None
        self._today = time.strftime("%Y-%m-%d")
        self._dated = False
        self._second, self._clock = -1, ""

    def lines(self, page: Sequence[events.Event]) -> list[str]:
        chosen = []
        for event in page:
            self._runs += type(event) is events.RunStarted
            update = self._projection.apply(event)
            if event in self._selection:
                chosen.append((event, update, self._runs))
        widest = max((len(event.branch) for event, _, _ in chosen), default=0)
        self._branch_column = max(self._branch_column, min(widest, MAX_BRANCH_COLUMN))
        lines = []
        for event, update, number in chosen:
            if self._columns and event.run not in (None, self._run_shown):
                lines += [""] * (self._run_shown is not None) + [self._paint(f"run {number} ({event.run})", "bold")]
                self._run_shown = event.run
            lines.append(self._line(event, update))
        return lines

    def _line(self, event: events.Event, update: Update) -> str:
        took = _seconds_taken(event, update)
        when = f"{event.seq:>{self._seq_column}} {self._time(event.time)}"
        kind = f"{event.kind:<18}"
        branch = f"{one_line(event.branch, None) or '-':<{self._branch_column}}"
        seconds = f"{'' if took is None else duration(took):>6}  "
        if update.usage and update.usage.total_tokens:
            seconds += f"({usage_line(update.usage)}) "
        elif isinstance(event, events.ModelAnswer) and event.reused:
            seconds += f"(reused from event {event.reused}) "
        room = DETAIL_CHARACTERS
        if self._columns and not getattr(event, "error", None):  # An error is not cut to fit the width.
            room = max(MIN_DETAIL_COLUMN, self._columns - len(f"{when} {kind} {branch} {seconds}") - 1)
        if self._colour:
            when, seconds = self._paint(when, "dim"), self._paint(seconds, "dim")
            kind = self._paint(kind, _style(event, update))
        detail = event_detail(event)
        if type(event) is events.EffectCancelled:
            detail += "".join(f": {each.label}" for each in update.ended)
        return f"{when} {kind} {branch} {seconds}{one_line(detail, room)}".rstrip()

    def _time(self, moment: float) -> str:
        """From the first event that is not of today, every line has its date."""
        if (second := int(moment)) != self._second:
            stamp = local_time(second)
            self._dated |= not stamp.startswith(self._today)
            self._second, self._clock = second, stamp if self._dated else stamp[-8:]
        return f"{self._clock}.{int(moment % 1 * 1000):03d}"

    def _paint(self, text: str, style: str | None) -> str:
        return f"\x1b[{_CODES[style]}m{text}\x1b[0m" if self._colour and style else text


def _seconds_taken(event: events.Event, update: Update) -> float | None:
    """The duration of whatever the event ends."""
    if type(event) is events.RunSuspended or type(event) is events.RunFinished:
        return event.seconds
    for each in update.transitions if type(event) is events.AgentFinished else update.ended:
        if each.kind != "queue":
            return update.time - each.since
    return None


def _style(event: events.Event, update: Update) -> str | None:
    status = update.outcome or update.run_status
    if status in ("cancelled", "waiting", "paused", "denied"):
        return "yellow"
    if status in ("failed", "interrupted"):
        return "red"
    family = event.kind.partition("_")[0]
    return "bold" if family == "run" else _COLOURS.get(family)
