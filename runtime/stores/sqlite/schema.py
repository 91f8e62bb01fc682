"""The SQLite store's format. Any change to these statements or to the lock file's offsets needs a new `FORMAT`."""

from ..blobs.sql import SQLITE_TABLES
from ..formats import SLEEPING, UNSETTLED
from ..listing import SQLITE_MIGRATION

APPLICATION_ID = int.from_bytes(b"tlsk", "big")

# `events` and `marks` keep their rowids: in a WITHOUT ROWID table, a search loads the large values that it passes.
FORMAT_1 = (
    """CREATE TABLE sessions (
        id INTEGER PRIMARY KEY,
        name TEXT NOT NULL UNIQUE,
        epoch INTEGER NOT NULL,
        last_seq INTEGER NOT NULL DEFAULT 0,
        status TEXT NOT NULL DEFAULT 'idle',
        topology TEXT,
        created REAL,
        updated REAL
    )""",
    f"CREATE INDEX unsettled ON sessions (name) WHERE {UNSETTLED}",
    """CREATE TABLE events (
        session INTEGER NOT NULL,
        first_seq INTEGER NOT NULL,
        last_seq INTEGER NOT NULL,
        lines BLOB NOT NULL,
        PRIMARY KEY (session, last_seq)
    )""",
    """CREATE TABLE marks (
        session INTEGER NOT NULL,
        key TEXT NOT NULL,
        value BLOB NOT NULL,
        PRIMARY KEY (session, key)
    )""",
    "CREATE TABLE mail (id INTEGER PRIMARY KEY, address TEXT NOT NULL, epoch INTEGER, posted REAL, data BLOB)",
    # Epochs come from one counter, so a session that is deleted and created again never reuses an epoch.
    "CREATE TABLE epochs (latest INTEGER NOT NULL)",
    "INSERT INTO epochs VALUES (0)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    "PRAGMA user_version = 1",
)


def least_due(blocked: str) -> str:
    """SQL for the `due` of the row of `mailboxes` that is being updated."""
    least = "(SELECT min(r.due) FROM mailbox_rows AS r WHERE r.address = mailboxes.address AND kind = '{}')"
    return f"""(SELECT min(least) FROM (
        SELECT {least.format("signal")} AS least
        UNION ALL SELECT CASE WHEN NOT {blocked} THEN {least.format("message")} END
    ))"""


# Turns format 1 into format 2, and rewrites no event. A new store is made the same way, so all stores are alike.
MIGRATION = (
    # Every acquire, commit and delete of a process that knows only format 1 names this column, and so fails.
    "ALTER TABLE sessions RENAME COLUMN epoch TO lease_epoch",
    "ALTER TABLE sessions ADD COLUMN trimmed INTEGER NOT NULL DEFAULT 0",
    f"CREATE INDEX sleeping ON sessions (name) WHERE {SLEEPING}",
    "ALTER TABLE events ADD COLUMN checksum INTEGER",
    "ALTER TABLE marks ADD COLUMN checksum INTEGER",
    """CREATE TABLE mailboxes (
        address TEXT PRIMARY KEY,
        topology TEXT NOT NULL,
        messages INTEGER NOT NULL DEFAULT 0,
        failed INTEGER NOT NULL DEFAULT 0,
        blocked INTEGER NOT NULL DEFAULT 0,
        due INTEGER
    ) WITHOUT ROWID""",
    "CREATE INDEX due_mailboxes ON mailboxes (topology, due, address) WHERE due IS NOT NULL",
    """CREATE TABLE mailbox_rows (
        position INTEGER PRIMARY KEY,
        address TEXT NOT NULL,
        kind TEXT NOT NULL,
        due INTEGER NOT NULL,
        name TEXT,
        checksum INTEGER NOT NULL,
        data BLOB NOT NULL
    )""",
    "CREATE INDEX queued_rows ON mailbox_rows (address, kind, due)",
    "CREATE UNIQUE INDEX named_rows ON mailbox_rows (address, name) WHERE name IS NOT NULL",
    """CREATE TRIGGER row_inserted AFTER INSERT ON mailbox_rows BEGIN
        UPDATE mailboxes SET messages = messages + (new.kind = 'message'), failed = failed + (new.kind = 'failed')
        WHERE address = new.address;
        UPDATE mailboxes SET due = new.due WHERE address = new.address AND (due IS NULL OR due > new.due)
            AND (new.kind = 'signal' OR new.kind = 'message' AND NOT blocked);
    END""",
    f"""CREATE TRIGGER row_deleted AFTER DELETE ON mailbox_rows BEGIN
        UPDATE mailboxes SET messages = messages - (old.kind = 'message'), failed = failed - (old.kind = 'failed'),
            due = {least_due("blocked")}
        WHERE address = old.address;
        DELETE FROM mailboxes
        WHERE address = old.address AND topology = '' AND due IS NULL AND messages = 0 AND failed = 0;
    END""",
    """CREATE TABLE receipts (
        address TEXT,
        id TEXT,
        position INTEGER NOT NULL,
        until INTEGER NOT NULL,
        checksum INTEGER NOT NULL,
        PRIMARY KEY (address, id)
    ) WITHOUT ROWID""",
    "CREATE INDEX expiring_receipts ON receipts (until)",
    "CREATE TABLE positions (latest INTEGER NOT NULL)",
    "INSERT INTO positions VALUES (0)",
    *SQLITE_TABLES,
    *SQLITE_MIGRATION,
    "PRAGMA user_version = 2",
)
