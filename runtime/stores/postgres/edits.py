"""The function that runs the operations of operations.py in the server, and its arguments.

It first locks every mailbox that it may touch, in the order of their addresses, and a commit has locked its sessions
before that. So replicas cannot deadlock. Each later statement of a function sees all that was committed before it, so
the counts and `due` that it computes under those locks are exact, and positions rise in the order of commits.
"""

from collections.abc import Iterable
from itertools import accumulate

from ..operations import DONE, FULL, GONE, REPEAT, Operation
from .database import numbers, texts

_LEAST_DUE = """(
    SELECT r.due FROM mailbox_rows AS r WHERE r.address = addresses[box] AND r.kind = '{}' ORDER BY r.due LIMIT 1
)"""
# `IS TRUE` keeps the planner from searching all rows of the address, which costs the same in an empty table.
_AT_POSITION = "position = op.number AND (address = op.address) IS TRUE"
_NAMED = "address = op.address AND name = op.name"

# An edit whose outcome is not DONE on entry is skipped. A mailbox that does not exist is locked by inserting it with no
# topology. Each mailbox is updated once, at the end: every update of a row makes the next in that transaction slower.
FUNCTIONS = f"""
    CREATE FUNCTION next_position() RETURNS bigint LANGUAGE sql SECURITY DEFINER RETURN nextval('positions');

    CREATE FUNCTION edit_mailboxes(
        INOUT outcomes int[], addresses bytea[], actions bytea[], edits int[], boxes int[], names bytea[],
        numbers bigint[], times float8[], topologies bytea[], kinds bytea[], starts int[], sizes int[], payload bytea,
        OUT positions bigint[], OUT removed int[]
    ) LANGUAGE plpgsql AS $function$
    DECLARE
        op record;
        old_kind text;
        old_position bigint;
        final_topology bytea;
        more_messages int[] := array_fill(0, ARRAY[cardinality(addresses)]);
        more_failed int[] := more_messages;
        new_topology bytea[] := array_fill(NULL::bytea, ARRAY[cardinality(addresses)]);
        new_blocked boolean[] := array_fill(NULL::boolean, ARRAY[cardinality(addresses)]);
    BEGIN
        positions := array_fill(0, ARRAY[cardinality(outcomes)]);
        removed := array_fill(0, ARRAY[cardinality(outcomes)]);
        INSERT INTO mailboxes (address) SELECT unnest(addresses)
        ON CONFLICT (address) DO UPDATE SET blocked = excluded.blocked WHERE false;

        FOR op IN
            SELECT encode(o.action, 'escape') AS action, o.edit, o.box, addresses[o.box] AS address, o.name, o.number,
                o.time, o.topology, encode(o.kind, 'escape') AS kind, o.start, o.size
            FROM unnest(actions, edits, boxes, names, numbers, times, topologies, kinds, starts, sizes)
                AS o (action, edit, box, name, number, time, topology, kind, start, size)
        LOOP
            CONTINUE WHEN outcomes[op.edit] <> {DONE};
            old_kind := NULL;
            CASE op.action
            WHEN 'test receipt' THEN
                SELECT position INTO old_position FROM receipts WHERE address = op.address AND id = op.name;
                IF FOUND THEN outcomes[op.edit] := {REPEAT}; positions[op.edit] := old_position; END IF;
            WHEN 'test name' THEN
                SELECT position INTO old_position FROM mailbox_rows WHERE {_NAMED};
                IF FOUND THEN outcomes[op.edit] := {REPEAT}; positions[op.edit] := old_position; END IF;
            WHEN 'test room' THEN
                PERFORM FROM mailboxes WHERE address = op.address AND op.number <= messages + more_messages[op.box]
                    - coalesce((SELECT (kind = 'message')::int FROM mailbox_rows WHERE {_NAMED}), 0);
                IF FOUND THEN outcomes[op.edit] := {FULL}; END IF;
            WHEN 'test row' THEN
                PERFORM FROM mailbox_rows WHERE {_AT_POSITION};
                IF NOT FOUND THEN outcomes[op.edit] := {GONE}; END IF;
            WHEN 'take' THEN
                DELETE FROM mailbox_rows WHERE {_AT_POSITION} RETURNING kind INTO old_kind;
            WHEN 'remove' THEN
                DELETE FROM mailbox_rows WHERE {_NAMED} RETURNING kind INTO old_kind;
                removed[op.edit] := removed[op.edit] + FOUND::int;
            WHEN 'put' THEN
                IF op.name IS NOT NULL THEN
                    DELETE FROM mailbox_rows WHERE {_NAMED} RETURNING kind INTO old_kind;
                END IF;
                positions[op.edit] := next_position();
                INSERT INTO mailbox_rows VALUES (
                    positions[op.edit], op.address, op.kind, op.time, op.name, positions[op.edit] + op.number,
                    substr(payload, op.start, op.size)
                );
                more_messages[op.box] := more_messages[op.box] + (op.kind = 'message')::int;
                more_failed[op.box] := more_failed[op.box] + (op.kind = 'failed')::int;
                new_topology[op.box] := op.topology;
            WHEN 'block' THEN
                new_blocked[op.box] := op.number <> 0;
                new_topology[op.box] := op.topology;
            WHEN 'put receipt' THEN
                INSERT INTO receipts
                VALUES (op.address, op.name, positions[op.edit], op.time, positions[op.edit] + op.number);
            END CASE;
            IF old_kind = 'message' THEN more_messages[op.box] := more_messages[op.box] - 1; END IF;
            IF old_kind = 'failed' THEN more_failed[op.box] := more_failed[op.box] - 1; END IF;
        END LOOP;

        FOR box IN 1..cardinality(addresses) LOOP
            UPDATE mailboxes SET
                topology = coalesce(new_topology[box], topology),
                messages = messages + more_messages[box],
                failed = failed + more_failed[box],
                blocked = coalesce(new_blocked[box], blocked),
                due = least(
                    {_LEAST_DUE.format("signal")},
                    CASE WHEN NOT coalesce(new_blocked[box], blocked) THEN {_LEAST_DUE.format("message")} END
                )
            WHERE address = addresses[box] RETURNING topology INTO final_topology;
            IF coalesce(final_topology, '') = '' THEN
                DELETE FROM mailboxes
                WHERE address = addresses[box] AND due IS NULL AND messages = 0 AND failed = 0;
            END IF;
        END LOOP;
    END $function$;

    CREATE FUNCTION delete_mailbox(deleted bytea) RETURNS void LANGUAGE plpgsql AS $function$
    BEGIN
        INSERT INTO mailboxes (address) VALUES (deleted)
        ON CONFLICT (address) DO UPDATE SET blocked = excluded.blocked WHERE false;
        DELETE FROM mailbox_rows WHERE address = deleted AND kind IN ('signal', 'failed');
        DELETE FROM receipts WHERE address = deleted;
        DELETE FROM mailboxes WHERE address = deleted AND messages = 0;
        UPDATE mailboxes SET blocked = false, failed = 0, due = (
            SELECT r.due FROM mailbox_rows AS r WHERE r.address = deleted AND r.kind = 'message' ORDER BY r.due LIMIT 1
        ) WHERE address = deleted;
    END $function$;
"""

CALL = """edit_mailboxes(
    {outcomes}, %(op_addresses)s::bytea[], %(op_actions)s::bytea[], %(op_edits)s::int[], %(op_boxes)s::int[],
    %(op_names)s::bytea[], %(op_numbers)s::bigint[], %(op_times)s::float8[], %(op_topologies)s::bytea[],
    %(op_kinds)s::bytea[], %(op_starts)s::int[], %(op_sizes)s::int[], %(op_data)b::bytea
)"""


def arguments(operations: Iterable[Operation]) -> dict[str, object]:
    """The parameters of `CALL`."""
    columns = list(zip(*operations, strict=True)) or [()] * len(Operation._fields)
    actions, edits, addresses, names, integers, times, topologies, kinds, data = columns
    boxes = {address: box for box, address in enumerate(sorted(set(addresses)), 1)}
    sizes = list(map(len, data))
    return {
        "op_addresses": texts(boxes),
        "op_actions": texts(actions),
        "op_edits": numbers(edits),
        "op_boxes": numbers(map(boxes.__getitem__, addresses)),
        "op_names": texts(names),
        "op_numbers": numbers(integers),
        "op_times": numbers(map(float, times)),
        "op_topologies": texts(topologies),
        "op_kinds": texts(kinds),
        "op_starts": numbers(accumulate(sizes[:-1], initial=1) if sizes else ()),
        "op_sizes": numbers(sizes),
        "op_data": b"".join(data),
    }
