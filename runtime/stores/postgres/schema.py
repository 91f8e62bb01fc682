"""The PostgreSQL store's format. Any change to `_TABLES` needs a new `FORMAT`."""

from ..refusals import Unusable
from ..schema import UNSETTLED
from .database import Database

FORMAT = 1

_CREATION_LOCK = int.from_bytes(b"tlsk", "big")

# Epochs come from an identity column. It repeats no value after a deletion and, unlike a sequence, needs no grant.
_TABLES = f"""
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
    INSERT INTO tellask_format VALUES ({FORMAT});
"""
_PRESENT = "SELECT tablename::text FROM pg_tables WHERE schemaname = '{schema}'"
# CREATE ... IF NOT EXISTS would race with other replicas, and needs the right to create a schema even if it exists.
_CREATE = f"""
    SELECT pg_advisory_xact_lock({_CREATION_LOCK}, 0);
    DO $$ BEGIN
        IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '{{schema}}') THEN CREATE SCHEMA "{{schema}}"; END IF;
        IF NOT EXISTS ({_PRESENT}) THEN {_TABLES} END IF;
    END $$
"""


def prepare(database: Database, schema: str, *, create: bool) -> None:
    """Check that the schema holds a store that this version can use. With `create`, an empty schema is set up."""
    present = _PRESENT.format(schema=schema)
    if not (tables := database.run(present)):
        if not create:
            raise Unusable(f"it does not exist: the database has no tables in the schema {schema}")
        database.run_script(_CREATE.format(schema=schema))
        tables = database.run(present)
    if ("tellask_format",) not in tables:
        raise Unusable(f"the schema {schema} holds another program's tables; choose another with ?schema=NAME")
    ((found,),) = database.run(f'SELECT max(version) FROM "{schema}".tellask_format')
    if found is None:
        raise Unusable("it is corrupt: the table tellask_format is empty")
    if found > FORMAT:
        raise Unusable(f"it has format {found}, and this tellask reads up to format {FORMAT}; upgrade tellask")
