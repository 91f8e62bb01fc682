"""The views through which one INSERT performs a whole commit, or a group of mailbox edits.

They are TEMP, so they belong to one connection and are not part of the format. In their rows 0 means "no value", and
data is a `bytearray`, since `sqlite3` binds None and `bytes` twenty times more slowly.
"""

from ..operations import DONE, FULL, GONE, REPEAT
from .deflating import SHOULD_DEFLATE
from .schema import least_due

REFUSED = "batch refused"
"""The message with which the insert of a commit aborts."""

_ID = "(SELECT id FROM sessions WHERE name = new.name)"
# A row with a `last_seq` is a chunk of events: its trigger checks the epoch and seq, then writes the chunk and the
# session's row. One with only a `first_seq` is the use of a blob at that seq, with the holder for its `key` and the
# digest for its `checksum`. Any other with a `key` is a mark.
_INCOMING = f"""
CREATE TEMP VIEW incoming (name, epoch, first_seq, last_seq, time, status, topology, key, checksum, full_size, data)
AS SELECT 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0;

CREATE TEMP TRIGGER incoming_chunk INSTEAD OF INSERT ON incoming WHEN new.last_seq BEGIN
    UPDATE sessions SET last_seq = new.last_seq, created = coalesce(created, new.time), updated = new.time
    WHERE name = new.name AND lease_epoch = new.epoch AND last_seq = new.first_seq - 1;
    SELECT RAISE(ABORT, '{REFUSED}') WHERE changes() = 0;
    INSERT INTO events VALUES ({_ID}, new.first_seq, new.last_seq, new.data, new.checksum, nullif(new.full_size, 0));
    UPDATE sessions
    SET status = coalesce(nullif(new.status, 0), status), topology = coalesce(nullif(new.topology, 0), topology)
    WHERE (new.status != 0 OR new.topology != 0) AND name = new.name;
END;

CREATE TEMP TRIGGER incoming_use INSTEAD OF INSERT ON incoming WHEN new.first_seq AND NOT new.last_seq BEGIN
    INSERT INTO blobs
    SELECT {_ID}, new.checksum, {SHOULD_DEFLATE}, iif({SHOULD_DEFLATE}, deflate(new.data), new.data)
    WHERE NOT EXISTS (SELECT 1 FROM blobs WHERE session = {_ID} AND digest = new.checksum);
    INSERT INTO blob_uses VALUES ({_ID}, new.checksum, new.key, new.first_seq)
    ON CONFLICT (session, digest, holder) DO UPDATE SET last_seq = excluded.last_seq;
END;

CREATE TEMP TRIGGER incoming_mark INSTEAD OF INSERT ON incoming WHEN new.key != 0 AND NOT new.first_seq BEGIN
    INSERT INTO marks VALUES ({_ID}, new.key, new.data, new.checksum, nullif(new.full_size, 0))
    ON CONFLICT (session, key) DO UPDATE
    SET value = excluded.value, checksum = excluded.checksum, full_size = excluded.full_size;
END;
"""

_NAMED = "address = new.address AND name = nullif(new.name, 0)"
_AT_POSITION = "position = new.number AND address = new.address"
_OPEN_MAILBOX = """
    INSERT INTO mailboxes (address, topology) VALUES (new.address, new.topology)
    ON CONFLICT (address) DO UPDATE SET topology = excluded.topology WHERE topology != excluded.topology
"""
# What each action of operations.py does, unless its edit has been refused. Edit 0 stands for those of a commit, which
# have no outcome: if one is refused, the whole statement aborts.
_ACTIONS = {
    "test receipt": f"""
        INSERT INTO outcomes SELECT new.edit, {REPEAT}, position, 0 FROM receipts
        WHERE address = new.address AND id = new.name;
    """,
    "test name": f"INSERT INTO outcomes SELECT new.edit, {REPEAT}, position, 0 FROM mailbox_rows WHERE {_NAMED};",
    "test room": f"""
        INSERT INTO outcomes SELECT new.edit, {FULL}, 0, 0
        WHERE new.number <= coalesce((SELECT messages FROM mailboxes WHERE address = new.address), 0)
            - coalesce((SELECT kind = 'message' FROM mailbox_rows WHERE {_NAMED}), 0);
    """,
    "test row": f"""
        INSERT INTO outcomes SELECT new.edit, CASE new.edit WHEN 0 THEN RAISE(ABORT, '{REFUSED}') ELSE {GONE} END, 0, 0
        WHERE NOT EXISTS (SELECT 1 FROM mailbox_rows WHERE {_AT_POSITION});
    """,
    "take": f"DELETE FROM mailbox_rows WHERE {_AT_POSITION};",
    "remove": f"""
        DELETE FROM mailbox_rows WHERE {_NAMED};
        INSERT INTO outcomes SELECT new.edit, {DONE}, 0, 1 WHERE new.edit AND changes()
        ON CONFLICT (edit) DO UPDATE SET removed = removed + 1;
    """,
    "put": f"""
        DELETE FROM mailbox_rows WHERE {_NAMED};
        {_OPEN_MAILBOX};
        UPDATE positions SET latest = latest + 1;
        INSERT INTO mailbox_rows
        SELECT latest, new.address, new.kind, new.time, nullif(new.name, 0), latest + new.number, new.data
        FROM positions;
        INSERT INTO outcomes SELECT new.edit, {DONE}, latest, 0 FROM positions WHERE new.edit
        ON CONFLICT (edit) DO UPDATE SET position = excluded.position;
    """,
    "block": f"""
        {_OPEN_MAILBOX};
        UPDATE mailboxes SET blocked = new.number, due = {least_due("new.number")}
        WHERE address = new.address AND blocked != new.number;
    """,
    "put receipt": """
        INSERT INTO receipts SELECT new.address, new.name, latest, new.time, latest + new.number FROM positions;
    """,
    # A row of `incoming`, so that a commit with edits is still one statement.
    "commit": """
        INSERT INTO incoming VALUES (
            new.address, new.name, new.number, new.time, new.topology, new.kind, new.extra1, new.extra2, new.extra3,
            new.extra4, new.data
        );
    """,
}
_OPERATIONS = """
CREATE TEMP TABLE outcomes (edit INTEGER PRIMARY KEY, outcome INTEGER, position INTEGER, removed INTEGER);

CREATE TEMP VIEW operations (
    action, edit, address, name, number, time, topology, kind, extra1, extra2, extra3, extra4, data
) AS SELECT 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0;

CREATE TEMP TRIGGER "forget outcomes" INSTEAD OF INSERT ON operations WHEN new.action = 'forget outcomes' BEGIN
    DELETE FROM outcomes;
END;
""" + "".join(
    f"""
    CREATE TEMP TRIGGER "{action}" INSTEAD OF INSERT ON operations
    WHEN new.action = '{action}' AND NOT EXISTS (SELECT 1 FROM outcomes WHERE edit = new.edit AND outcome != {DONE})
    BEGIN {body} END;
    """
    for action, body in _ACTIONS.items()
)

VIEWS = _INCOMING + _OPERATIONS
