"""The steps of a copy, and what it refuses.

The source is never locked or written, so it is read in many snapshots. Those are one state, since the copy fails
unless the source has the same `Version` after the last of them as before the first.

The target gets the `MARKER` session before anything else, and no system opens it until that is deleted. The marker's
lock keeps out a second copy. Its one event says that the target was found empty, so that all else in it is from a
copy, and the next attempt may keep or delete it.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from itertools import chain
from typing import NamedTuple, TypeAlias

from ....actors.errors import Refused, SessionBusy, StoreCorrupt, StoreError
from ....actors.ports.store import Batch, Lease
from .. import open_database, unfinished_copy, without_secrets
from ..sqlite.store import SqliteStore
from . import logs
from .marker import MARKER, is_unfinished
from .records import MAILBOX_TABLES, Totals, Version
from .sqlite import SqliteTables
from .tables import Tables

Progress: TypeAlias = Callable[[str, int], AbstractContextManager[logs.Advance]]
"""Is entered for each phase, with its name and its number of events."""


class Copied(NamedTuple):
    totals: Totals
    was_there: bool
    """The target held exactly this already, and nothing was written."""


def copy_store(
    source_name: str, target_name: str, progress: Progress = lambda *_: nullcontext(lambda _: None)
) -> Copied:
    """Copy a store that nobody uses into an empty or missing one, or finish such a copy, and verify it."""
    if {source_name, target_name} & {"memory", ":memory:"}:
        raise Refused("a store in memory ends with its process; copy between SQLite files and postgresql:// URLs")
    with _opened(source_name, create=False) as source:
        # Opening the target may create it, so the source is checked first.
        if is_unfinished(source.store):
            raise unfinished_copy(source_name)
        _require_unused(source)
        version = source.version()
        _require_intact(source)
        with _opened(target_name, create=True) as target:
            if source.identity() == target.identity():
                raise Refused(f"{source.name} and {target.name} are the same store")
            _require_unused(target)
            if not is_unfinished(target.store) and any(held := target.version().totals):
                with _unchanged(source, version):
                    if held != version.totals or _difference(source, target, version.totals, progress):
                        raise _not_empty(target, held)
                return Copied(held, was_there=True)
            lease = _mark(target)
            with _unchanged(source, version):
                _write(source, target, version.totals, progress)
                if difference := _difference(source, target, version.totals, progress):
                    raise StoreError(f"the copy in {target.name} differs from its source in {difference}")
            target.store.delete(MARKER, lease.epoch)
    return Copied(version.totals, was_there=False)


@contextmanager
def _opened(where: str, *, create: bool) -> Iterator[Tables]:
    with closing(open_database(where, create=create)) as store:
        if isinstance(store, SqliteStore):
            yield SqliteTables(store, where)
        else:
            from .postgres import PostgresTables

            yield PostgresTables(store, without_secrets(where))


def _require_unused(tables: Tables) -> None:
    """A live run also shows where the first test cannot see its process, such as one of release 0.1.0."""
    if tables.is_open_elsewhere() or any(not info.asleep for info in tables.store.sessions("", "running")):
        raise Refused(f"the store {tables.name} is in use; stop every process that has it open, and copy again")


def _require_intact(tables: Tables) -> None:
    if found := tables.store.find_damage():
        more = f", and {len(found) - 1:,} more that `tellask log --check` lists" if len(found) > 1 else ""
        raise StoreCorrupt(f"cannot read the store {tables.name}: it is corrupt: {found[0]}{more}")


@contextmanager
def _unchanged(source: Tables, version: Version) -> Iterator[None]:
    """A change may also show as damage or as a difference, so it is looked for after those too."""
    changed = Refused(
        f"the store {source.name} changed while it was copied; stop every process that has it open, and copy again"
    )
    try:
        yield
    except (StoreError, Refused):
        if source.version() != version:
            raise changed from None
        raise
    if source.version() != version:
        raise changed
    _require_unused(source)


def _mark(target: Tables) -> Lease:
    target.store.require_mailboxes()
    (lease,) = target.store.acquire([MARKER])
    if isinstance(lease, SessionBusy):
        raise Refused(f"another copy is writing to the store {target.name}")
    if not lease.last_seq:
        # A process may have opened the store, or written to it, since it was last looked at. From now on none can.
        try:
            _require_unused(target)
            if any(held := target.version().totals):
                raise _not_empty(target, held)
        except Refused:
            target.store.delete(MARKER, lease.epoch)
            raise
        claim = Batch(session=MARKER, epoch=lease.epoch, first_seq=1, events=(b"{}",), time=0)
        for refusal in filter(None, target.store.commit([claim])):
            raise refusal
    return lease


def _not_empty(target: Tables, held: Totals) -> Refused:
    return Refused(
        f"the store {target.name} is not empty (sessions: {held.sessions:,}, mailboxes: {held.mailboxes:,}), and a "
        "copy overwrites nothing; name a new file, or a new schema with ?schema=NAME"
    )


def _write(source: Tables, target: Tables, totals: Totals, progress: Progress) -> None:
    """Of an earlier attempt, the logs that are whole and still the same are kept."""
    target.clear_all_but_logs()
    with progress("copying", totals.events) as advance:
        for name in logs.differing(source, target, advance):
            target.store.delete(name, logs.acquire(target, [name])[0].epoch)
            target.store.release(name)
        for page in source.sessions():
            kept = target.sessions_among(page)
            logs.copy_sessions(source, target, [record for record in page if record.name not in kept], advance)
        for table in MAILBOX_TABLES:
            for records in source.pages(table):
                target.insert(table, records)
        target.skip_positions(source.last_position())


def _difference(source: Tables, target: Tables, totals: Totals, progress: Progress) -> str | None:
    """Read both stores again, and name the first thing that is not the same."""
    with progress("verifying", totals.events) as advance:
        for name in logs.differing(source, target, advance):
            return f"the session {name!r}"
        for table in MAILBOX_TABLES:
            if not logs.same(*(chain.from_iterable(each.pages(table)) for each in (source, target))):
                return f"the table {table.name}"
        # These are counted by the database, so they would also show a row that the paging of both had passed over.
        if target.version().totals != totals:
            return "its totals"
        _require_intact(target)
    return None
