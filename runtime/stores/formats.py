"""What the formats of the SQLite and PostgreSQL stores have in common."""

from functools import cache

from ...actors.ports.store import Batch, SessionInfo, Status

FORMAT = 2

ASLEEP = "asleep"
"""The stored status of a run that is `running` and `asleep`."""
UNSETTLED = "status IN ('running', 'interrupted')"
SLEEPING = f"status = '{ASLEEP}'"

# Format 2 renames `epoch`, and each of format 1's expressions names that column. So a statement for format 1 fails on
# a store that another process has migrated, and cannot give an answer that ignores trimming or checksums.
_COLUMNS = {
    "epoch": ("epoch", "lease_epoch"),
    "owner": ("owner", "lease_owner"),
    "trimmed": ("0 * epoch", "trimmed"),
    "checksum": ("nullif(epoch, epoch)", "checksum"),
    "full_size": ("nullif(epoch, epoch)", "full_size"),
}


@cache
def in_format(statement: str, version: int) -> str:
    """The statement with each name in angle brackets, such as `<epoch>`, replaced by that format's column."""
    for name, columns in _COLUMNS.items():
        statement = statement.replace(f"<{name}>", columns[version - 1])
    return statement


def stored_status(batch: Batch) -> str | None:
    return ASLEEP if batch.asleep and batch.status == "running" else batch.status


def status_conditions(status: Status | None) -> tuple[str, ...]:
    """Disjoint conditions, each with its partial index, that find the sessions which may have this status."""
    if status == "running":
        return UNSETTLED, SLEEPING
    return (UNSETTLED,) if status == "interrupted" else ()


def session_info(
    session: str, stored: Status, topology: str | None, events: int, created: float, updated: float, trimmed: int
) -> SessionInfo:
    asleep = stored == ASLEEP
    return SessionInfo(
        session=session,
        status="running" if asleep else stored,
        topology=topology,
        events=events,
        created=created,
        updated=updated,
        asleep=asleep,
        trimmed=trimmed,
    )
