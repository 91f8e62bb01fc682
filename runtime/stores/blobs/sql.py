"""The tables of blobs and their uses, and the triggers that free them; part of the format."""

from .packing import MARK

_COLUMNS = [f"ALTER TABLE {table} ADD COLUMN full_size {{}}" for table in ("events", "marks")]
_INDEX = "CREATE INDEX uses_of_holder ON blob_uses (session, holder, last_seq)"
_FREE_BLOB = """
    DELETE FROM blobs WHERE session = old.session AND digest = old.digest
    AND NOT EXISTS (SELECT 1 FROM blob_uses WHERE session = old.session AND digest = old.digest);
"""
_FREE_USES = f"DELETE FROM blob_uses WHERE session = old.session AND holder = '{MARK}' || old.key"
# The commit that replaces a mark has renewed the uses that it still needs.
_NOT_RENEWED = "last_seq < (SELECT last_seq FROM sessions WHERE id = old.session)"
_OF_PACKED_MARK = "ON marks FOR EACH ROW WHEN (old.full_size IS NOT NULL)"

SQLITE_TABLES = (
    *(column.format("INTEGER") for column in _COLUMNS),
    """CREATE TABLE blobs (
        session INTEGER NOT NULL,
        digest BLOB NOT NULL,
        deflated INTEGER NOT NULL,
        data BLOB NOT NULL,
        PRIMARY KEY (session, digest)
    )""",
    """CREATE TABLE blob_uses (
        session INTEGER,
        digest BLOB,
        holder TEXT,
        last_seq INTEGER NOT NULL,
        PRIMARY KEY (session, digest, holder)
    ) WITHOUT ROWID""",
    _INDEX,
    f"CREATE TRIGGER use_deleted AFTER DELETE ON blob_uses BEGIN {_FREE_BLOB} END",
    f"CREATE TRIGGER mark_deleted AFTER DELETE {_OF_PACKED_MARK} BEGIN {_FREE_USES}; END",
    f"CREATE TRIGGER mark_replaced AFTER UPDATE {_OF_PACKED_MARK} BEGIN {_FREE_USES} AND {_NOT_RENEWED}; END",
)

# The triggers fire when the whole statement is done, so they see all that a commit has written. No holder is null: that
# condition keeps a search by digest from using the index, as it might if it was planned while the table was empty.
POSTGRES_TABLES = f"""
    {"; ".join(column.format("bigint") for column in _COLUMNS)};
    CREATE TABLE blobs (session bigint, digest bytea, data bytea NOT NULL, PRIMARY KEY (session, digest));
    CREATE TABLE blob_uses (
        session bigint,
        digest bytea,
        holder bytea,
        last_seq bigint NOT NULL,
        PRIMARY KEY (session, digest, holder)
    );
    {_INDEX} WHERE holder IS NOT NULL;
    CREATE FUNCTION free_blob() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $function$
    BEGIN {_FREE_BLOB} RETURN NULL; END $function$;
    CREATE FUNCTION free_uses_of_mark() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $function$
    BEGIN {_FREE_USES} AND (TG_OP = 'DELETE' OR {_NOT_RENEWED}); RETURN NULL; END $function$;
    CREATE TRIGGER use_deleted AFTER DELETE ON blob_uses FOR EACH ROW EXECUTE FUNCTION free_blob();
    CREATE TRIGGER mark_changed AFTER DELETE OR UPDATE {_OF_PACKED_MARK} EXECUTE FUNCTION free_uses_of_mark();
"""
