"""Large and repeated values are stored once, come back byte for byte, and go with the last thing that uses them."""

import json
import os
import random
import tracemalloc

import pytest
from store_support import Writer, slow_on_sqlite, sql
from support import WAIT, completed, events, finish, topology
from support.entities import Handler, entities

import tellask
from tellask import SessionBusy
from tellask.actors.ports.mailbox import Edit
from tellask.cli import main
from tellask.runtime.stores import open_store
from tellask.runtime.stores.blobs import packing
from tellask.testing import ScriptedModel, VirtualClock, call

KB = 1 << 10


def noise(seed, size=100 * KB):
    return random.Random(seed).randbytes(size // 2).hex().encode()


def compact(value):
    return json.dumps(value, separators=(",", ":"))


def blob_bytes(where):
    return sql(where, "SELECT coalesce(sum(length(data)), 0) FROM blobs")[0][0]


def stored_bytes(where):
    tables = "SELECT length(lines) AS size FROM events UNION ALL SELECT length(value) FROM marks"
    return blob_bytes(where) + sql(where, f"SELECT sum(size) FROM ({tables}) AS rows")[0][0]


def holds(where, value):
    return any(value[50 * KB :][:20] in bytes(data) for (data,) in sql(where, "SELECT data FROM blobs"))


def awkward(rng):
    """Bytes with long strings, and with escapes that are nested, unusual or broken."""
    text = "".join(rng.choices('ab "\\\n\t\ré😀' + rng.choice(["", "\0\f"]), k=rng.choice([1500, 20_000])))
    for _ in range(rng.randrange(4)):
        text = json.dumps([text], ensure_ascii=rng.random() < 0.2)
    oddities = [b"", b"\\", b'"', b"\xff", b"\\ud800", b"\\/", b"\\" * 20_001, bytes(20_000), rng.randbytes(20_000)]
    return b"".join(rng.choices([text.encode()] * 6 + oddities, k=rng.randint(1, 6)))


def test_any_bytes_come_back_as_they_were(store):
    rng, writer, log = random.Random(0), Writer(store, "s"), []
    for _ in range(8):
        lines = [awkward(rng).replace(b"\n", b"\\n") for _ in range(2)] * 2
        writer.append(events=tuple(lines), marks=(("k", mark := awkward(rng)),))
        log += lines
        assert store.mark("s", "k") == mark
    assert store.read("s", 0, 99) == log
    assert store.read("s", 7, 3) == log[7:10]


def test_data_that_looks_like_a_packed_row_is_only_data(shared, opened):
    writer = Writer(store := opened(shared), "s")
    writer.append(events=(noise(0),))
    ((packed,),) = sql(shared, "SELECT lines FROM events WHERE full_size IS NOT NULL")
    lines = (packed.replace(b"\n", b""), packed.replace(b"\n", b"") * 500)
    writer.append(events=lines, marks=(("small", packed), ("large", packed * 500)))
    assert store.read("s", 1, 9) == list(lines)
    assert (store.mark("s", "small"), store.mark("s", "large")) == (packed, packed * 500)


def same(value):
    """Gives the value back."""
    return value


async def wrap(ctx, value):
    return (await ctx.step(same, {"by": ctx.branch, "value": value}))["value"]


SHAPES = {
    "text": lambda: "\n".join(f'{noise(n, 40).decode()} "é"' for n in range(9000)),
    "rows": lambda: [{"id": n, "city": "Oslo", "kind": "a"} for n in range(11_000)],
    "documents": lambda: [{"id": n, "text": noise(n, 1500).decode()} for n in range(270)],
    "one sentence": lambda: "All work and no play makes Jack a dull boy. " * 9000,
}


@slow_on_sqlite
@pytest.mark.parametrize("shape", SHAPES)
def test_a_value_is_stored_once_however_it_is_wrapped(shared, shape):
    value = SHAPES[shape]()
    agents = topology(
        main=tellask.Sequence(steps=["step", "tool", "prompt"]),
        step=tellask.Function(run=wrap, save_as="first"),
        tool=tellask.LLM(prompt="Look:\n{{ input }}\nGo on.", tools=[same], save_as="second"),
        prompt=tellask.LLM(prompt="And once more: {{ input }}", save_as="third"),
    )
    model = ScriptedModel({"tool": [call("same", value=value), lambda _: value], "prompt": lambda _: value})
    with tellask.System(shared) as system:
        result = finish(system, agents, value, model=model, session="s")
        completed(result)
    with tellask.System(shared) as system:
        assert system.status("s").get(WAIT).state == result.state
        assert events(system, "s", "tool_called")[0].args == {"value": value}
    # The log and the checkpoint hold it about twenty times. A template writes a structure in a layout of its own.
    assert stored_bytes(shared) < (2 if isinstance(value, str) else 3.2) * len(compact(value))


@pytest.mark.parametrize(("ending", "bytes_for_each"), [("", 100), (" It is row {{ input }}.", 1100)])
def test_an_instruction_is_not_stored_again_for_each_item(tmp_path, ending, bytes_for_each):
    def size(instruction):
        batch = topology(each=tellask.Map(agent="ask"), ask=tellask.LLM(instruction=instruction + ending))
        with tellask.System(where := str(tmp_path / f"{len(instruction)}.db")) as system:
            completed(finish(system, batch, list(range(100)), model=ScriptedModel({"ask": "yes"}), session="s"))
            assert sum(event.instruction.startswith(instruction) for event in events(system, "s", "prompted")) == 100
        return stored_bytes(where)

    assert size(noise(0, 8000).decode()) - size("Answer.") < 80 * KB + 100 * bytes_for_each


def test_values_of_a_medium_size_that_hardly_repeat_stay_in_their_rows(shared, opened):
    writer = Writer(opened(shared), "s")
    writer.append(events=tuple(b'"%b"' % noise(n // 3, 8000) for n in range(30)))
    assert blob_bytes(shared) == 0


def test_rows_take_less_room_than_one_copy_though_they_are_also_quoted_and_laid_out_with_spaces(tmp_path, opened):
    rows, writer = SHAPES["rows"](), Writer(store := opened(where := str(tmp_path / "s.db")), "s")
    events = compact(rows), compact([compact(rows)]), compact({"prompt": f"Look:\n{json.dumps(rows)}"})
    writer.append(events=tuple(event.encode() for event in events))
    assert stored_bytes(where) < len(events[0]) / 2
    assert ([line.decode() for line in store.read("s", 0, 9)], store.find_damage()) == (list(events), [])
    sql(where, "UPDATE blobs SET data = substr(data, 1, 50) WHERE deflated")
    with pytest.raises(tellask.StoreCorrupt, match="is lost or damaged"):
        store.read("s", 0, 9)
    assert "a stored value of session 's' does not match its digest" in store.find_damage()


def test_a_page_counts_the_full_size_of_its_events(store):
    writer = Writer(store, "s")
    writer.append(events=(noise(0),) * 5)
    assert store.fitting("s", 0, 9, 250 * KB) == 3


def test_a_new_writer_shares_what_the_last_one_stored(shared, opened):
    for _ in range(2):
        Writer(store := opened(shared), "s").append(events=(noise(0),))
        store.close()
        assert 99 * KB <= blob_bytes(shared) <= 100 * KB


def test_trimming_frees_what_only_the_trimmed_events_and_marks_used(shared, opened):
    writer = Writer(store := opened(shared), "s")
    only, again, marked, unmarked = values = [noise(n) for n in range(4)]
    writer.append(events=tuple(values), marks=(("kept", marked), ("removed", unmarked)))
    writer.append(events=(again, b"1"))
    store.trim("s", writer.epoch, 4, ["removed"])
    assert [holds(shared, value) for value in values] == [False, True, True, False]
    assert (store.read("s", 0, 9), store.mark("s", "kept"), store.find_damage()) == ([again, b"1"], marked, [])
    store.trim("s", writer.epoch, 5, ["kept"])
    assert blob_bytes(shared) == 0
    writer.append(events=(only,))
    assert store.read("s", 0, 9) == [b"1", only]


def test_trimming_within_a_row_keeps_the_rest_of_it_whole(shared, opened):
    writer = Writer(store := opened(shared), "s")
    first, second = (b'"%b"' % noise(n, 20 * KB) for n in range(2))
    for _ in range(5):
        writer.append(events=(first, second))
    assert blob_bytes(shared) == 40 * KB
    store.trim("s", writer.epoch, 7, [])
    assert (store.read("s", 0, 9), store.find_damage()) == ([second, first, second], [])
    store.trim("s", writer.epoch, 9, [])
    assert (store.read("s", 0, 9), store.find_damage(), blob_bytes(shared)) == ([second], [], 0)


def test_a_replaced_mark_frees_what_only_it_used(shared, opened):
    writer = Writer(store := opened(shared), "s")
    logged, old, both, new = values = [noise(n) for n in range(4)]
    writer.append(events=(logged,), marks=(("", logged + old + both),))
    writer.append(marks=(("", old), ("", both + new)), mailbox=Edit(block=("s", "t", True)))
    assert [holds(shared, value) for value in values] == [True, False, True, True]
    assert (store.mark("s", ""), store.find_damage()) == (both + new, [])
    writer.append(marks=(("", b"small"),))
    assert [holds(shared, value) for value in values] == [True, False, False, False]
    assert (store.mark("s", ""), store.read("s", 0, 1), store.find_damage()) == (b"small", [logged], [])


def test_storing_and_freeing_a_value_take_as_many_steps_beside_many_others(tmp_path, opened):
    writer = Writer(store := opened(tmp_path / "s.db"), "s")

    def steps():
        taken = []
        store._database._connection.set_progress_handler(lambda: taken.append(1), 1)
        writer.append(marks=(("k", noise(0)),))
        assert store.mark("s", "k") == noise(0)
        writer.append(marks=(("k", b"small"),))
        store.trim("s", writer.epoch, 1, [])
        store._database._connection.set_progress_handler(None, 0)
        return len(taken)

    steps()
    writer.append(events=(noise(2),))
    few = steps()
    writer.append(events=(noise(1, 1000 * KB),))
    assert steps() == few


def test_a_refused_batch_stores_and_frees_nothing(shared, opened):
    store = opened(shared)
    stale, other = Writer(store, "stale"), Writer(store, "other")
    stale.append(marks=(("k", noise(0)),))
    refused = stale.batch(events=(noise(1),), marks=(("k", noise(2)),), epoch=stale.epoch + 9)
    busy, accepted = store.commit([refused, other.batch(events=(noise(3),))])
    assert (type(busy), accepted) == (SessionBusy, None)
    assert [holds(shared, noise(n)) for n in range(4)] == [True, False, False, True]
    assert (store.read("other", 0, 9), store.find_damage()) == ([noise(3)], [])


def test_a_reader_whose_blobs_are_freed_under_it_gets_what_is_there_now(pair, monkeypatch):
    store, reader = pair
    writer = Writer(store, "s")
    writer.append(events=(noise(0), noise(1)), marks=(("k", noise(2)),))
    changes, references = [], packing.references

    def after_a_change(packed):
        while changes:
            changes.pop()()
        return references(packed)

    monkeypatch.setattr(packing, "references", after_a_change)
    changes.append(lambda: writer.append(marks=(("k", noise(3)),)))
    assert reader.mark("s", "k") == noise(3)
    changes.append(lambda: store.trim("s", writer.epoch, 1, []))
    assert reader.read("s", 0, 1) == [noise(1)]
    changes.append(lambda: store.delete("s", writer.epoch))
    assert reader.read("s", 0, 9) == []


def test_a_fork_has_its_own_copy_and_deleting_leaves_none(shared):
    value = noise(0).decode()
    with tellask.System(shared) as system:
        completed(finish(system, topology(wrap=wrap), value, session="s"))
        fork = system.fork("s").get(WAIT)
        system.delete("s").get(WAIT)
        assert system.status(fork).get(WAIT).output == value
        system.delete(fork).get(WAIT)
    assert sql(shared, "SELECT session FROM blobs UNION SELECT session FROM blob_uses") == []


def test_a_copy_of_a_store_has_the_values_whole_and_once(shared, tmp_path, opened):
    source, value = str(tmp_path / "source.db"), noise(0).decode()
    with tellask.System(source) as system:
        completed(finish(system, topology(wrap=wrap), value, session="s"))
    main(["copy", "--from", source, "--to", shared], standalone_mode=False)
    original, copy = opened(source), opened(shared)
    assert copy.read("s", 0, 99) == original.read("s", 0, 99)
    assert value.encode() in copy.mark("s", "checkpoint")
    assert (blob_bytes(shared) <= 100 * KB, copy.find_damage()) == (True, [])


def test_an_entity_keeps_its_state_and_loses_its_old_messages(shared):
    async def keep_first(ctx, text):
        if "first" not in ctx.state:
            await ctx.set("first", text)

    boxes, clock = entities(box=Handler(keep_first, keep="1d")), VirtualClock()
    with tellask.System(shared, clock=clock) as system:
        box = system.entity(boxes, "box", "k")
        for number in range(4):
            box.ask(noise(number).decode()).get(WAIT)
        box.ask("small").get(WAIT)
        clock.advance(2 * 86400).get(WAIT)
    assert [holds(shared, noise(n)) for n in range(4)] == [True, False, False, False]
    with tellask.System(shared) as system:
        assert system.entity(boxes, "box", "k").state().get(WAIT) == {"first": noise(0).decode()}


@pytest.fixture
def traced():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()


def test_the_memory_store_holds_one_copy_and_frees_it(traced):
    writer = Writer(store := open_store("memory"), "s")
    before = traced()
    for number in range(6):
        writer.append(events=(b'[%d,"%b"]' % (number, noise(0, 200 * KB)),), marks=(("k", noise(0, 200 * KB)),))
    assert traced() - before < 300 * KB
    store.delete("s", writer.epoch)
    assert traced() - before < 50 * KB


@pytest.mark.slow
def test_a_writers_memory_does_not_grow_with_the_number_of_values(tmp_path, opened, traced):
    writer, used = Writer(opened(tmp_path / "s.db"), "s"), []
    for _ in range(3):
        for _ in range(20):
            writer.append(
                events=(*(os.urandom(20 * KB).hex().encode() for _ in range(20)), os.urandom(50 * KB).hex().encode())
            )
        used.append(traced())
    assert used[2] - used[1] < 100 * KB
