"""The SQLite store's format. Any change to `TABLES` or to the lock file's offsets needs a new `FORMAT`."""

APPLICATION_ID = int.from_bytes(b"tlsk", "big")
FORMAT = 1

UNSETTLED = "status IN ('running', 'interrupted')"

# `events` and `marks` keep their rowids: in a WITHOUT ROWID table, a search loads the large values that it passes.
TABLES = (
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
    f"PRAGMA user_version = {FORMAT}",
)

REFUSED = "batch refused"
"""The message with which an insert into `incoming` aborts."""

# One INSERT into this view performs a whole commit: its triggers check the epoch and seq, then write events, marks and
# the session's row. A row with a `key` is a mark, and a row with a `last_seq` is a chunk of events. 0 means "no value".
# The view is TEMP, so it belongs to one connection and is not part of the format.
INCOMING = f"""
CREATE TEMP VIEW incoming (name, epoch, first_seq, last_seq, time, status, topology, key, data)
AS SELECT 0, 0, 0, 0, 0, 0, 0, 0, 0;

CREATE TEMP TRIGGER incoming_chunk INSTEAD OF INSERT ON incoming WHEN new.last_seq BEGIN
    UPDATE sessions SET last_seq = new.last_seq, created = coalesce(created, new.time), updated = new.time
    WHERE name = new.name AND epoch = new.epoch AND last_seq = new.first_seq - 1;
    SELECT RAISE(ABORT, '{REFUSED}') WHERE changes() = 0;
    INSERT INTO events VALUES ((SELECT id FROM sessions WHERE name = new.name), new.first_seq, new.last_seq, new.data);
    UPDATE sessions
    SET status = coalesce(nullif(new.status, 0), status), topology = coalesce(nullif(new.topology, 0), topology)
    WHERE (new.status != 0 OR new.topology != 0) AND name = new.name;
END;

CREATE TEMP TRIGGER incoming_mark INSTEAD OF INSERT ON incoming WHEN new.key != 0 BEGIN
    INSERT OR REPLACE INTO marks VALUES ((SELECT id FROM sessions WHERE name = new.name), new.key, new.data);
END;
"""
