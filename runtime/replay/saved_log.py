"""Reads a session's log as `tellask log --json` wrote it, and refuses one that is not whole."""

from collections.abc import Iterable, Iterator

import msgspec

from ...actors.errors import Refused
from ...actors.log.events import Event, Logged, RunFinished, RunSlept, RunStarted, RunSuspended
from ...topology.errors import UnreadableFile
from ...topology.load.text import name_of, read_text
from ..simulation.invariants.log import trimmed_through

_HOW = "save it with `tellask log SESSION --json`"
_decode = msgspec.json.Decoder(Logged).decode


def read_log(path: str) -> list[Event]:
    """The events in a file, or on standard input if the path is `-`."""
    name = name_of(path)
    lines = read_text(path).rstrip().split("\n")
    try:
        events = whole(_events(lines))
    except Refused as error:
        raise UnreadableFile(f"{name}: {error}") from None
    # It would pass for an interrupted run, of which much less is checked.
    last = next((event for event in reversed(events) if event.run), None)
    if not isinstance(last, RunFinished | RunSuspended | RunSlept):
        raise UnreadableFile(
            f"{name}: it ends at event {len(events)}, in the middle of a run. If it is cut short, {_HOW} again. "
            "If the run was still going on, or had crashed, replay its session from the store"
        )
    return events


def whole(log: Iterable[object]) -> list[Event]:
    """The events, if they are one session's from its first on, and hold a run."""
    events, log = list[Event](), list(log)
    if trimmed_through([event for event in log if isinstance(event, Event)]):
        raise Refused(
            "the log has been trimmed, so only its store has the state that it starts from; replay the session from "
            "there, with --session alone or with `recorded`"
        )
    for seq, event in enumerate(log, 1):
        if not isinstance(event, Event):
            raise Refused(f"a log holds events, such as system.events gives, not {event!r:.80}")
        if event.seq < seq:
            raise Refused(f"event {event.seq} comes after event {seq - 1}; give one session's log, in its order")
        if event.seq > seq:
            raise Refused(f"event {seq} is missing, so the log is cut or filtered; {_HOW}, without --branch or --kind")
        events.append(event)
    if not any(isinstance(event, RunStarted) for event in events):
        raise Refused("the log holds no run" if events else f"the log is empty; {_HOW}")
    return events


def _events(lines: list[str]) -> Iterator[Event]:
    for number, line in enumerate(lines, 1):
        if not (line := line.strip()):
            continue
        try:
            # Values are checksummed as bytes, so escapes and spacing must be as the store had them.
            yield _decode(msgspec.json.encode(msgspec.json.decode(line)))
        except msgspec.ValidationError as error:
            raise Refused(f"line {number} is not an event ({error}); {_HOW}, which writes one a line") from None
        except (msgspec.DecodeError, RecursionError):
            cut = number == len(lines) and line.startswith('{"')
            raise Refused(
                f"line {number} is cut short; {_HOW} again"
                if cut
                else f"line {number} is not a JSON object; {_HOW}, which writes one a line"
            ) from None
