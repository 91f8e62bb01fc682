"""The single SQL statement that commits the batches of many sessions."""

from collections.abc import Sequence
from itertools import accumulate

from ....actors.ports.store import Batch
from ..chunks import chunks
from .database import numbers, texts

# `checked` locks each session's row, in the order given, and checks its epoch and seq. `outcome.ids` has each batch's
# session id, or 0 if the batch is refused. `piece` locates each chunk and mark in one binary value, `data`.
# `updated_sessions` is an INSERT that always conflicts: an UPDATE would need a join, and a join that was planned while
# the table was empty could take quadratic time.
COMMIT = """
    WITH checked AS MATERIALIZED (
        SELECT b.*, coalesce(s.id, 0) AS id
        FROM unnest(
            %(names)s::bytea[], %(epochs)s::bigint[], %(firsts)s::bigint[], %(counts)s::bigint[],
            %(times)s::float8[], %(statuses)s::bytea[], %(topologies)s::bytea[]
        ) WITH ORDINALITY AS b (name, epoch, first_seq, count, time, status, topology, position)
        LEFT JOIN LATERAL (
            SELECT id FROM sessions WHERE name = b.name AND epoch = b.epoch AND last_seq = b.first_seq - 1
            FOR NO KEY UPDATE
        ) AS s ON true
    ), outcome AS MATERIALIZED (
        SELECT array_agg(id ORDER BY position) AS ids, array_agg(position::int) FILTER (WHERE id = 0) AS refused
        FROM checked
    ), updated_sessions AS (
        INSERT INTO sessions AS s (id, name, epoch, last_seq, status, topology, updated) OVERRIDING SYSTEM VALUE
        SELECT id, name, epoch, first_seq + count - 1, coalesce(encode(status, 'escape'), ''), topology, time
        FROM checked WHERE id > 0
        ON CONFLICT (id) DO UPDATE
        SET last_seq = excluded.last_seq,
            status = coalesce(nullif(excluded.status, ''), s.status),
            topology = coalesce(excluded.topology, s.topology),
            created = coalesce(s.created, excluded.updated),
            updated = excluded.updated
    ), piece AS MATERIALIZED (
        SELECT (SELECT ids FROM outcome)[batch] AS session, first_seq, last_seq, key, start, size
        FROM unnest(
            %(batches)s::int[], %(first_seqs)s::bigint[], %(last_seqs)s::bigint[], %(keys)s::bytea[],
            %(starts)s::int[], %(sizes)s::int[]
        ) AS p (batch, first_seq, last_seq, key, start, size)
    ), inserted_events AS (
        INSERT INTO events SELECT session, first_seq, last_seq, substr(%(data)b::bytea, start, size)
        FROM piece WHERE session > 0 AND key IS NULL
    ), upserted_marks AS (
        INSERT INTO marks SELECT session, key, substr(%(data)b::bytea, start, size)
        FROM piece WHERE session > 0 AND key IS NOT NULL
        ON CONFLICT (session, key) DO UPDATE SET value = excluded.value
    )
    SELECT refused FROM outcome
"""


def values_of(batches: Sequence[Batch]) -> dict[str, object]:
    """The parameters of `COMMIT`. That statement returns the 1-based positions of the batches that it refused."""
    pieces: list[tuple[int, int, int, str | None, bytes]] = []
    for position, batch in enumerate(batches, 1):
        pieces += ((position, first, last, None, lines) for first, last, lines in chunks(batch.events, batch.first_seq))
        pieces += ((position, 0, 0, key, value) for key, value in dict(batch.marks).items())
    positions, first_seqs, last_seqs, keys, data = zip(*pieces, strict=True)
    sizes = list(map(len, data))
    return {
        "names": texts(batch.session for batch in batches),
        "epochs": numbers(batch.epoch for batch in batches),
        "firsts": numbers(batch.first_seq for batch in batches),
        "counts": numbers(len(batch.events) for batch in batches),
        "times": numbers(float(batch.time) for batch in batches),
        "statuses": texts(batch.status for batch in batches),
        "topologies": texts(batch.topology for batch in batches),
        "batches": numbers(positions),
        "first_seqs": numbers(first_seqs),
        "last_seqs": numbers(last_seqs),
        "keys": texts(keys),
        "starts": numbers(accumulate(sizes[:-1], initial=1)),
        "sizes": numbers(sizes),
        "data": b"".join(data),
    }
