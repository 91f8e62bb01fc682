"""The PostgreSQL store's format. Any change to its tables or functions needs a new `FORMAT`."""

from ..blobs.sql import POSTGRES_TABLES
from ..formats import SLEEPING, UNSETTLED
from ..listing import POSTGRES_MIGRATION
from ..refusals import Unusable
from .database import Database
from .edits import FUNCTIONS

_CREATION_LOCK = int.from_bytes(b"tlsk", "big")

# Epochs come from an identity column. It repeats no value after a deletion and, unlike a sequence, needs no grant.
_FORMAT_1 = f"""
    CREATE TABLE sessions (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        name bytea NOT NULL UNIQUE,
        epoch bigint GENERATED ALWAYS AS IDENTITY,
        owner bigint,
        last_seq bigint NOT NULL DEFAULT 0,
        status text NOT NULL DEFAULT 'idle',
        topology bytea,
        created float8,
        updated float8
    ) WITH (fillfactor = 70);
    CREATE INDEX unsettled ON sessions (name) WHERE {UNSETTLED};
    CREATE TABLE events (
        session bigint NOT NULL,
        first_seq bigint NOT NULL,
        last_seq bigint NOT NULL,
        lines bytea NOT NULL,
        PRIMARY KEY (session, last_seq)
    );
    CREATE TABLE marks (session bigint NOT NULL, key bytea NOT NULL, value bytea NOT NULL, PRIMARY KEY (session, key));
    CREATE UNLOGGED TABLE mail (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        address bytea NOT NULL,
        epoch bigint,
        posted timestamptz NOT NULL DEFAULT now(),
        data bytea NOT NULL
    );
    CREATE TABLE tellask_format (version integer NOT NULL);
    INSERT INTO tellask_format VALUES (1);
"""
_NEW_TABLES = ("mailboxes", "mailbox_rows", "receipts", "blobs", "blob_uses")
_NEW_FUNCTIONS = ("next_position", "edit_mailboxes", "delete_mailbox", "free_blob", "free_uses_of_mark")
# Turns format 1 into format 2, and rewrites no event. A new store is made the same way, so all stores are alike.
# - Every statement with which a process that knows only format 1 takes, writes, releases or deletes a session names
#   `epoch` or `owner`, and so fails.
# - No `kind` is null. That condition keeps a search by name from using `queued_rows`, as it might if it was planned
#   while the table was empty.
# - A search for a mailbox's first row passes the deleted ones until they are vacuumed, so that happens early.
_MIGRATION = f"""
    ALTER TABLE sessions RENAME COLUMN epoch TO lease_epoch;
    ALTER TABLE sessions RENAME COLUMN owner TO lease_owner;
    ALTER TABLE sessions ADD COLUMN trimmed bigint NOT NULL DEFAULT 0;
    CREATE INDEX sleeping ON sessions (name) WHERE {SLEEPING};
    ALTER TABLE events ADD COLUMN checksum bigint;
    ALTER TABLE marks ADD COLUMN checksum bigint;
    CREATE TABLE mailboxes (
        address bytea PRIMARY KEY,
        topology bytea,
        messages bigint NOT NULL DEFAULT 0,
        failed bigint NOT NULL DEFAULT 0,
        blocked boolean NOT NULL DEFAULT false,
        due float8
    ) WITH (fillfactor = 70, autovacuum_vacuum_scale_factor = 0.02);
    CREATE INDEX due_mailboxes ON mailboxes (topology, due, address) WHERE due IS NOT NULL;
    CREATE TABLE mailbox_rows (
        position bigint PRIMARY KEY,
        address bytea NOT NULL,
        kind text NOT NULL,
        due float8 NOT NULL,
        name bytea,
        checksum bigint NOT NULL,
        data bytea NOT NULL
    ) WITH (autovacuum_vacuum_scale_factor = 0.02);
    CREATE INDEX queued_rows ON mailbox_rows (address, kind, due, position) WHERE kind IS NOT NULL;
    CREATE UNIQUE INDEX named_rows ON mailbox_rows (address, name) WHERE name IS NOT NULL;
    CREATE SEQUENCE positions OWNED BY mailbox_rows.position;
    CREATE TABLE receipts (
        address bytea,
        id bytea,
        position bigint NOT NULL,
        until float8 NOT NULL,
        checksum bigint NOT NULL,
        PRIMARY KEY (address, id)
    );
    CREATE INDEX expiring_receipts ON receipts (until);
    {POSTGRES_TABLES}
    {POSTGRES_MIGRATION}
    {FUNCTIONS}
    GRANT EXECUTE ON FUNCTION {", ".join(_NEW_FUNCTIONS)} TO PUBLIC;
    UPDATE tellask_format SET version = 2;
"""
_NEW_OBJECTS = [f"'TABLE {name}'" for name in _NEW_TABLES] + [f"'FUNCTION {name}'" for name in _NEW_FUNCTIONS]
# The right to migrate is tested first, since a role that lacks it could still take the locks, and stall the others.
# What is new gets the owner and the grants of `sessions`.
MIGRATE = f"""
    DO $$ DECLARE
        old pg_class := (SELECT c FROM pg_class AS c WHERE oid = 'sessions'::regclass);
        object text;
        granted record;
    BEGIN
        IF NOT (pg_has_role(old.relowner, 'USAGE') AND has_schema_privilege(old.relnamespace, 'CREATE')) THEN
            RAISE insufficient_privilege;
        END IF;
        LOCK TABLE tellask_format IN EXCLUSIVE MODE;
        IF (SELECT max(version) FROM tellask_format) <> 1 THEN RETURN; END IF;
        LOCK TABLE sessions, events, marks;
        {_MIGRATION}
        FOREACH object IN ARRAY ARRAY[{", ".join(_NEW_OBJECTS)}] LOOP
            EXECUTE format('ALTER %s OWNER TO %s', object, old.relowner::regrole);
        END LOOP;
        FOR granted IN SELECT * FROM aclexplode(old.relacl) LOOP
            EXECUTE format(
                'GRANT %s ON {", ".join(_NEW_TABLES)} TO %s %s',
                granted.privilege_type,
                CASE granted.grantee WHEN 0 THEN 'PUBLIC' ELSE granted.grantee::regrole::text END,
                CASE WHEN granted.is_grantable THEN 'WITH GRANT OPTION' END
            );
        END LOOP;
    END $$
"""
_PRESENT = "SELECT tablename::text FROM pg_tables WHERE schemaname = '{schema}'"
# CREATE ... IF NOT EXISTS would race with other replicas, and needs the right to create a schema even if it exists.
_CREATE = f"""
    SELECT pg_advisory_xact_lock({_CREATION_LOCK}, 0);
    DO $$ BEGIN
        IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '{{schema}}') THEN CREATE SCHEMA "{{schema}}"; END IF;
        IF NOT EXISTS ({_PRESENT}) THEN {_FORMAT_1} {_MIGRATION} END IF;
    END $$
"""


def prepare(database: Database, schema: str, *, create: bool) -> None:
    """Check that the schema holds a store. With `create`, an empty schema is set up."""
    present = _PRESENT.format(schema=schema)
    if not (tables := database.run(present)):
        if not create:
            raise Unusable(f"it does not exist: the database has no tables in the schema {schema}")
        database.run_script(_CREATE.format(schema=schema))
        tables = database.run(present)
    if ("tellask_format",) not in tables:
        raise Unusable(f"the schema {schema} holds another program's tables; choose another with ?schema=NAME")
