"""Finds the runs that are older than an entity's `keep`, so that they can be removed from its log."""

from typing import NamedTuple

from ....topology.values import record
from ...kernel.actor import Ref, ask
from ...log.events import RunStarted, decode_event
from ...log.folds.history import CHECKPOINT, History, position_mark, run_mark, snapshot_mark
from ...services.store import ReadMark
from ..reading import history_from, pages

MAX_EVENTS = 20_000
"""About how many events one step removes."""


class Cut(NamedTuple):
    """The events up to `through` and their `marks` may go, once the next run's `snapshot` is stored."""

    through: int
    marks: tuple[str, ...]
    snapshot: bytes
    is_last: bool


async def find_cut(store: Ref, session: str, through: int, *, can_checkpoint: bool) -> Cut | None:
    """The last start of a run before which all runs have ended by this seq. So the last run is never removed."""
    if not can_checkpoint:  # The run that the stored checkpoint ends with must stay, and all after it.
        saved = History(await ask(store, ReadMark(session, CHECKPOINT))).summary
        through = min(through, saved.first_seq - 1 if saved else 0)
    history, marks = await history_from(store, session, 0), list[str]()
    first, end, cut = history.seq + 1, 0, (0, 0, history.first_state)
    async for page in pages(store, session, history.seq):
        for line in page:
            history.apply(event := decode_event(line), len(line))
            if isinstance(event, RunStarted):
                cut = (event.seq - 1, len(marks), history.first_state) if end else cut
                marks += (run_mark(str(event.run)), position_mark(str(event.run)), snapshot_mark(event.seq))
            if event.run is not None and (end := event.seq) > through:
                break
        if end > through or cut[0] - first >= MAX_EVENTS:
            break
    seq, count, state = cut
    return Cut(seq, tuple(marks[:count]), bytes(record(state)), seq - first < MAX_EVENTS) if seq else None
