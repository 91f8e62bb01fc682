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
    1: {"epoch": "epoch", "owner": "owner", "trimmed": "0 * epoch", "checksum": "nullif(epoch, epoch)"},
    2: {"epoch": "lease_epoch", "owner": "lease_owner", "trimmed": "trimmed", "checksum": "checksum"},
}


@cache
def in_format(statement: str, version: int) -> str:
    """The statement with `<epoch>`, `<owner>`, `<trimmed>` and `<checksum>` replaced by that format's columns."""
    for name, column in _COLUMNS[version].items():
        statement = statement.replace(f"<{name}>", column)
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
