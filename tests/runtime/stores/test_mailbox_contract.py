"""What the MailboxStore protocol promises, on every store. test_mailbox_model.py covers the combinations."""

import math
import threading

import pytest
from msgspec.structs import replace
from store_support import Writer, change, data_of, due_now, kinds, numbered, put, putting, row
from support import WAIT

from tellask import MailboxStore, SessionBusy, StoreError
from tellask.actors.ports.mailbox import Applied, Due, Edit, MailboxInfo, Request


def test_a_new_store_has_mailboxes_and_they_are_empty(store):
    assert isinstance(store, MailboxStore)
    store.require_mailboxes()
    assert (store.edit([]), store.peek([], 0), store.mailbox([])) == ([], [], [])
    assert (store.peek([("a", 9)], 9), store.mailbox(["a"]), store.mailboxes("", "", 9)) == ([[]], [None], [])
    assert (store.find("a", "n"), store.rows("a", "message", None, 9), store.expire(9, 9)) == (None, [], False)
    assert (store.due("t", 9, None, 9), change(store)) == (Due((), True, None, None), Applied("done"))


@pytest.mark.parametrize("text", ["0", "a\0b", "é'\"\\ ,{}\U0010ffff", "NULL"])
def test_a_row_comes_back_exactly(store, text):
    dues = (0, 5e-324, 0.1 + 0.2, 1_700_000_000.1234567, 1e300)
    rows = [row(text, bytes(range(256)), topology=text, due=due, name=text + str(due)) for due in dues]
    rows += [row(text, b"", topology=text, due=2e300, name=name) for name in (text, "", None)]
    stored = [replace(each, position=at) for each, at in zip(rows, put(store, *rows), strict=True)]
    assert store.peek([(text, 9)], math.inf) == [stored] == [store.rows(text, "message", None, 9)]
    assert [store.find(text, each.name) for each in stored[:-1]] == stored[:-1]
    assert store.due(text, 0, None, 9).mailboxes == ((0, text),)
    info = MailboxInfo(address=text, topology=text, messages=8, failed=0, blocked=False, due=0)
    assert store.mailbox([text, "other", text]) == [info, None, info]
    assert store.mailboxes(text, "", 9) == [info]


def test_a_position_is_never_given_again(store):
    (first,) = put(store, row())
    store.delete("a", Writer(store, "a").epoch)
    assert put(store, row())[0] > first


def test_blocking_holds_back_messages_but_not_signals_or_peeking(store):
    put(store, row(data=b"m"), row(data=b"s", kind="signal", due=5), row(kind="failed"))
    change(store, block=("a", "t", True))
    assert (due_now(store, 4), store.due("t", 4, None, 9).next, due_now(store, 5)) == ([], 5, ["a"])
    assert data_of(store.peek([("a", 9)], 5)[0]) == [b"s", b"m"]
    change(store, block=("a", "t", False))
    assert due_now(store) == ["a"]


def test_each_group_of_a_peek_has_its_own_limits(store):
    put(store, *[row(kind="signal")] * 1001, *[row(data=b"now")] * 3, *[row(data=b"later", due=1)] * 3)
    put(store, *[row("large", bytes(600_000), kind, due=due) for kind, due in [("signal", 0), ("message", 0)] * 3])
    some, none, large = store.peek([("a", 2), ("a", 0), ("large", 9)], 1)
    assert (data_of(some), len(none)) == ([b""] * 1000 + [b"now"] * 2 + [b"later"] * 2, 1000)
    assert [each.kind for each in large] == ["signal", "signal", "message", "message"]


def test_the_conditions_of_a_request_are_tested_in_order(store):
    named = row(name="n")
    first, *others = store.edit(
        [
            putting(named, receipt=("id", 9), max_messages=1),
            putting(row(), receipt=("id", 9), max_messages=0),
            putting(named, if_absent=True, max_messages=0),
            putting(row(), receipt=("refused", 9), max_messages=1),
            putting(named, receipt=("refused", 9), max_messages=1),
            putting(row("b"), receipt=("id", 9)),
        ]
    )
    assert others[:3] == [Applied("repeat", first.position)] * 2 + [Applied("full")]
    assert [answer.outcome for answer in (first, *others[3:])] == ["done"] * 3


def test_a_refused_batch_leaves_none_of_its_edit_and_fails_no_other(store):
    (position,) = put(store, row("shared"))
    writers = [Writer(store, name) for name in ("z wins", "loses", "stale", "plain")]
    take = (("shared", position),)
    edits = [Edit(take=take, put=(row(w.session),), block=(w.session, "t", True)) for w in writers[:2]]
    batches = [
        writers[0].batch(mailbox=edits[0]),
        writers[1].batch(mailbox=edits[1], marks=(("k", b"v"),)),
        writers[2].batch(mailbox=Edit(put=(row("stale"),)), first_seq=7),
        writers[3].batch(),
    ]
    answers = store.commit(batches)
    assert kinds(answers) == [type(None), SessionBusy, SessionBusy, type(None)]
    assert "row that session 'loses' was to take is gone" in str(answers[1])
    assert ([len(store.read(w.session, 0, 9)) for w in writers], store.mark("loses", "k")) == ([1, 0, 0, 1], None)
    assert [(info.address, info.messages) for info in store.mailboxes("", "", 9)] == [("shared", 0), ("z wins", 1)]


def test_a_large_group_keeps_its_order(store):
    names = [str(n) for n in range(1100, 0, -1)]
    writers = [Writer(store, name, lease) for name, lease in zip(names, store.acquire(names), strict=True)]
    edits = [Edit(put=(row(data=name.encode()), row("b", name.encode(), name="n"))) for name in names]
    assert set(store.commit([w.batch(mailbox=edit) for w, edit in zip(writers, edits, strict=True)])) == {None}
    assert data_of(store.rows("a", "message", None, 9999)) == [name.encode() for name in names]
    assert (store.find("b", "n").data, [info.messages for info in store.mailbox(["a", "b"])]) == (b"1", [1100, 1])
    answers = store.edit([putting(row(name), receipt=("id", 1)) for name in names * 2])
    assert answers[1100:] == [Applied("repeat", answer.position) for answer in answers[:1100]]
    assert [len(rows) for rows in store.peek([(name, 9) for name in names * 2], 0)] == [1] * 2200


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        *((putting(row(due=due)), "must be due at 0 or a finite time") for due in (-1, math.inf, math.nan)),
        (putting(row(), row(), if_absent=True), "exactly one row"),
        (putting(receipt=("id", 1)), "exactly one row"),
        (putting(row(), receipt=("id", math.nan)), "finite time"),
        (Request(edit=Edit(block=("a", "", True))), "needs a topology"),
        (putting(row("\udc80")), "not valid Unicode"),
        (putting(row(name="\udc80")), "not valid Unicode"),
        (putting(row(), receipt=("\udc80", 1)), "not valid Unicode"),
    ],
)
def test_a_malformed_request_is_an_error_and_nothing_is_changed(store, wrong, cause):
    with pytest.raises(StoreError, match=cause):
        store.edit([putting(row("good")), wrong])
    assert store.mailboxes("", "", 9) == []


def test_expiring_goes_on_in_bounded_steps(store):
    store.edit([putting(row("answer", topology="", due=1), receipt=(str(n), 5)) for n in range(1500)])
    store.edit([putting(row("answer", topology="", due=3), receipt=("kept", 6))])
    assert store.expire(5, 3)
    while store.expire(5, 3):
        pass
    assert [each.due for each in store.rows("answer", "message", None, 9)] == [3]
    again = store.edit([putting(row("answer", topology=""), receipt=(id, 9)) for id in ("1499", "kept")])
    assert [answer.outcome for answer in again] == ["done", "repeat"]


def test_a_sleeping_run_is_running_without_a_lock_until_a_batch_has_a_status(store):
    writer = Writer(store, "s")
    writer.append(status="running", asleep=True)
    writer.append()
    store.release("s")
    (info,) = store.sessions("", "running")
    assert (info.status, info.asleep, store.info("s"), store.sessions("", "interrupted")) == ("running", True, info, [])
    Writer(store, "s").append(status="running")
    store.release("s")
    assert (store.info("s").status, store.info("s").asleep) == ("interrupted", False)


@pytest.mark.parametrize("through", [0, 1, 2, 5, 6, 300, 605])
def test_a_trimmed_log_is_read_from_its_first_event_that_is_left(store, through):
    writer, neighbour = Writer(store, "s"), Writer(store, "t")
    for count in (1, 4, 600, 1):
        for each in writer, neighbour:
            each.append(count, marks=(("gone", b"1"), ("kept", b"2")))
    store.trim("s", writer.epoch, through, ["gone", "absent"])
    store.trim("s", writer.epoch, through - 1, [])
    writer.append()
    log = numbered(1, 607)
    for after in (0, through, through + 1, 607):
        for limit in (1, 3, 999):
            assert store.read("s", after, limit) == log[max(after, through) :][:limit]
    assert (store.info("s").events, store.info("s").trimmed) == (607, through)
    assert (store.mark("s", "gone"), store.mark("s", "kept")) == (None, b"2")
    assert (store.read("t", 0, 999), store.mark("t", "gone")) == (log[:-1], b"1")


def test_trimming_needs_the_latest_epoch_and_leaves_the_last_event(store):
    writer = Writer(store, "s")
    writer.append(3, marks=(("k", b"v"),))
    for session, epoch in ("s", writer.epoch + 1), ("unknown", writer.epoch):
        with pytest.raises(SessionBusy):
            store.trim(session, epoch, 1, ["k"])
    with pytest.raises(StoreError, match="must keep its last event"):
        store.trim("s", writer.epoch, 3, ["k"])
    assert (store.read("s", 0, 9), store.mark("s", "k")) == (numbered(1, 3), b"v")


def test_due_leaves_out_what_another_store_has_locked_and_pages_past_it(pair):
    one, other = pair
    put(one, *map(row, "abcd"))
    other.acquire(["a", "b"])
    one.acquire(["c"])
    assert one.due("t", 0, None, 2) == Due((), False, (0, "b"), None)
    assert one.due("t", 0, (0, "b"), 2) == Due(((0, "c"), (0, "d")), True, (0, "d"), None)
    other.release("a")
    assert due_now(one) == ["a", "c", "d"]
    other.close()
    assert due_now(one) == ["a", "b", "c", "d"]


@pytest.mark.postgres
def test_another_replica_gets_a_hint_after_an_edit(postgres, opened):
    url, hints = postgres.url(), threading.Semaphore(0)
    one, other = opened(url), opened(url)
    other.hint(hints.release, True)
    assert hints.acquire(timeout=WAIT)  # The first is for what it may have missed before it listened.
    put(one, row())
    assert hints.acquire(timeout=WAIT)
