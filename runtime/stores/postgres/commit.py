"""The single SQL statement that commits the batches of many sessions."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate

from ....actors.ports.store import Batch
from ..blobs.packing import Rows
from ..formats import stored_status
from ..operations import DONE, GONE
from . import edits
from .database import byte_strings, numbers, texts

# `checked` locks each session's row, in the order given, and checks its epoch and seq. In `accepted` and `outcome.ids`
# each batch has its session's id, or 0 if it is refused. `piece` locates each chunk and mark in one value, `data`.
# `updated_sessions` is an INSERT that always conflicts: an UPDATE would need a join, and a join that was planned while
# the table was empty could take quadratic time.
_COMMIT = """
    WITH checked AS MATERIALIZED (
        SELECT b.*, coalesce(s.id, 0) AS id
        FROM unnest(
            %(names)s::bytea[], %(epochs)s::bigint[], %(firsts)s::bigint[], %(counts)s::bigint[],
            %(times)s::float8[], %(statuses)s::bytea[], %(topologies)s::bytea[]
        ) WITH ORDINALITY AS b (name, epoch, first_seq, count, time, status, topology, position)
        LEFT JOIN LATERAL (
            SELECT id FROM sessions WHERE name = b.name AND <epoch> = b.epoch AND last_seq = b.first_seq - 1
            FOR NO KEY UPDATE
        ) AS s ON true
    ), accepted AS {materialized} (
        {accepted}
    ), outcome AS MATERIALIZED (
        SELECT array_agg(id ORDER BY position) AS ids, array_agg(position::int) FILTER (WHERE id = 0) AS refused
        FROM accepted
    ), updated_sessions AS (
        INSERT INTO sessions AS s (id, name, <epoch>, last_seq, status, topology, updated) OVERRIDING SYSTEM VALUE
        SELECT id, name, epoch, first_seq + count - 1, coalesce(encode(status, 'escape'), ''), topology, time
        FROM accepted WHERE id > 0
        ON CONFLICT (id) DO UPDATE
        SET last_seq = excluded.last_seq,
            status = coalesce(nullif(excluded.status, ''), s.status),
            topology = coalesce(excluded.topology, s.topology),
            created = coalesce(s.created, excluded.updated),
            updated = excluded.updated
    ), piece AS MATERIALIZED (
        SELECT (SELECT ids FROM outcome)[batch] AS session, first_seq, last_seq, key, start, size, checksum,
            {full_size} AS full_size
        FROM unnest(
            %(batches)s::int[], %(first_seqs)s::bigint[], %(last_seqs)s::bigint[], %(keys)s::bytea[],
            %(starts)s::int[], %(sizes)s::int[], %(checksums)s::bigint[]
        ) WITH ORDINALITY AS p (batch, first_seq, last_seq, key, start, size, checksum, number)
    ), inserted_events AS (
        INSERT INTO events SELECT session, first_seq, last_seq, substr(%(data)b::bytea, start, size){checksum}
        FROM piece WHERE session > 0 AND key IS NULL
    ), upserted_marks AS (
        INSERT INTO marks SELECT session, key, substr(%(data)b::bytea, start, size){checksum}
        FROM piece WHERE session > 0 AND key IS NOT NULL
        ON CONFLICT (session, key) DO UPDATE SET value = excluded.value{set_checksum}
    ){blobs}
    SELECT refused FROM outcome
"""
_ALL_CHECKED = {"accepted": "SELECT * FROM checked", "materialized": "NOT MATERIALIZED"}
_FORMAT_1 = {"checksum": "", "set_checksum": ""}
_FORMAT_2 = {
    "checksum": ", checksum, full_size",
    "set_checksum": ", checksum = excluded.checksum, full_size = excluded.full_size",
}
_NO_BLOBS = {"full_size": "NULL::bigint", "blobs": ""}
_BLOBS = {
    "full_size": "nullif((SELECT %(full_sizes)s::bigint[])[number], 0)",
    "blobs": """, used AS MATERIALIZED (
        SELECT (SELECT ids FROM outcome)[batch] AS session, digest, holder, seq, start, size
        FROM unnest(
            %(use_batches)s::int[], %(digests)s::bytea[], %(holders)s::bytea[], %(use_seqs)s::bigint[],
            %(blob_starts)s::int[], %(blob_sizes)s::int[]
        ) AS u (batch, digest, holder, seq, start, size)
    ), inserted_blobs AS (
        INSERT INTO blobs SELECT session, digest, substr(%(blobs)b::bytea, start, size) FROM used WHERE session > 0
        ON CONFLICT DO NOTHING
    ), upserted_uses AS (
        INSERT INTO blob_uses SELECT session, digest, holder, seq FROM used WHERE session > 0
        ON CONFLICT (session, digest, holder) DO UPDATE SET last_seq = excluded.last_seq
    )""",
}
# The function's argument needs every row of `checked`, so all sessions are locked before any mailbox is.
_OUTCOMES = f"(SELECT array_agg(CASE id WHEN 0 THEN {GONE} ELSE {DONE} END ORDER BY position) FROM checked)"
_EDITED = f"""
    SELECT name, epoch, first_seq, count, time, status, topology, position,
        CASE (SELECT outcomes FROM {edits.CALL.format(outcomes=_OUTCOMES)})[position]
        WHEN {DONE} THEN id ELSE 0 END AS id
    FROM checked
"""


@cache
def statement(version: int, *, with_edits: bool, with_blobs: bool) -> str:
    """It returns the 1-based positions of the batches that it refused.

    `with_edits`, it also takes the parameters of `edits.CALL`, in which each edit has the position of its batch for its
    number.
    """
    accepted = {"accepted": _EDITED, "materialized": "MATERIALIZED"} if with_edits else _ALL_CHECKED
    columns = _FORMAT_1 if version == 1 else _FORMAT_2
    return _COMMIT.format(**accepted, **columns, **(_BLOBS if with_blobs else _NO_BLOBS))


def values_of(batches: Sequence[Batch], rows: Sequence[Rows]) -> dict[str, object]:
    """The parameters of the statement, given each batch's rows. They include `digests` if there are blobs."""
    pieces: list[tuple[int, int, int, str | None, bytes, int, int]] = []
    uses: list[tuple[int, str, bytes, int, bytes]] = []
    for position, (chunks, marks, used) in enumerate(rows, 1):
        for first, last, lines, checksum, size in chunks:
            pieces.append((position, first, last, None, lines, checksum, size))
        for mark in marks:
            pieces.append((position, 0, 0, *mark))
        for holder_and_digest, seq_and_blob in used.items():
            uses.append((position, *holder_and_digest, *seq_and_blob))
    positions, first_seqs, last_seqs, keys, data, checksums, full_sizes = zip(*pieces, strict=True)
    sizes = list(map(len, data))
    values: dict[str, object] = {
        "names": texts(batch.session for batch in batches),
        "epochs": numbers(batch.epoch for batch in batches),
        "firsts": numbers(batch.first_seq for batch in batches),
        "counts": numbers(len(batch.events) for batch in batches),
        "times": numbers(float(batch.time) for batch in batches),
        "statuses": texts(map(stored_status, batches)),
        "topologies": texts(batch.topology for batch in batches),
        "batches": numbers(positions),
        "first_seqs": numbers(first_seqs),
        "last_seqs": numbers(last_seqs),
        "keys": texts(keys),
        "starts": numbers(accumulate(sizes[:-1], initial=1)),
        "sizes": numbers(sizes),
        "checksums": numbers(checksums),
        "data": b"".join(data),
    }
    if uses:
        positions, holders, digests, seqs, blobs = zip(*uses, strict=True)
        sizes = list(map(len, blobs))
        values |= {
            "full_sizes": numbers(full_sizes),
            "use_batches": numbers(positions),
            "digests": byte_strings(digests),
            "holders": texts(holders),
            "use_seqs": numbers(seqs),
            "blob_starts": numbers(accumulate(sizes[:-1], initial=1)),
            "blob_sizes": numbers(sizes),
            "blobs": b"".join(blobs),
        }
    return values
