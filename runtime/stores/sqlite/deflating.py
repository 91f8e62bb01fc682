"""Has SQLite compress the blobs that may hold JSON, as PostgreSQL compresses any value by itself.

The same rows are laid out in one way by the log and in another by a template or a model, and each layout has its own
blobs. A blob with no quote, such as an image's, is not worth the time. These are SQL functions, so that only a blob
which turns out to be new is compressed.
"""

import sqlite3
import zlib

SHOULD_DEFLATE = "instr(new.data, x'22') > 0"
INFLATED = "CASE WHEN deflated THEN inflate(CAST(data AS BLOB)) ELSE CAST(data AS BLOB) END"
"""The bytes for which a row of `blobs` stands."""


def add_functions(connection: sqlite3.Connection) -> None:
    connection.create_function("deflate", 1, lambda data: zlib.compress(data, 1), deterministic=True)
    connection.create_function("inflate", 1, _inflate, deterministic=True)


def _inflate(data: bytes) -> bytes:
    try:
        return zlib.decompress(data)
    except zlib.error:
        return data  # This does not match its digest, and is reported for that.
