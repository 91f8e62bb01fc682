"""What the Store protocol promises, on every store."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from store_support import Writer, kinds, numbered

from tellask.actors.errors import SessionBusy, StoreError
from tellask.actors.ports.store import Batch, Lease, SessionInfo, SharedStore, Store


def listed(store, prefix=""):
    return [info.session for info in store.sessions(prefix)]


def test_it_is_a_store(store):
    assert isinstance(store, Store)


def test_an_unknown_session_has_nothing(store):
    assert (store.read("s", 0, 10), store.mark("s", "k"), store.info("s"), listed(store)) == ([], None, None, [])


def test_empty_calls_get_empty_answers(store):
    assert (store.acquire([]), store.commit([])) == ([], [])


def test_a_held_session_is_busy_and_the_others_asked_for_are_not(store):
    store.acquire(["b"])
    answers = store.acquire(["a", "b", "c", "a"])
    assert kinds(answers) == [Lease, SessionBusy, Lease, SessionBusy]
    assert "'b'" in str(answers[1])


def test_being_refused_the_lock_leaves_its_holder_able_to_append(store):
    writer = Writer(store, "s")
    store.acquire(["s"])
    writer.append()


def test_the_next_lease_has_a_later_epoch_and_starts_at_the_end_of_the_log(store):
    first = Writer(store, "s")
    first.append(3)
    store.release("s")
    second = Writer(store, "s")
    assert (second.epoch > first.epoch, second.last_seq) == (True, 3)


def test_releasing_a_lock_that_is_not_held_does_nothing(store):
    store.acquire(["held"])
    store.release("other")
    assert kinds(store.acquire(["held", "other"])) == [SessionBusy, Lease]


def test_a_replaced_owner_changes_nothing(store):
    old = Writer(store, "s")
    old.append(status="paused", topology="old", marks=(("k", b"old"),))
    store.release("s")
    Writer(store, "s")
    before = store.info("s")
    late = old.batch(status="failed", topology="late", time=9.0, marks=(("k", b"late"),))
    assert kinds(store.commit([late])) == [SessionBusy]
    assert (store.info("s"), store.mark("s", "k"), store.read("s", 0, 9)) == (before, b"old", numbered(1, 1))


@pytest.mark.parametrize("first_seq", [0, 1, 2, 4])
def test_a_batch_must_start_right_after_the_end_of_the_log(store, first_seq):
    writer = Writer(store, "s")
    writer.append(2)
    assert kinds(store.commit([writer.batch(600, first_seq=first_seq)])) == [SessionBusy]
    assert store.read("s", 0, 999) == numbered(1, 2)


def test_a_session_that_was_never_acquired_cannot_be_written(store):
    assert kinds(store.commit([Writer(store, "s", Lease(0, 0)).batch()])) == [SessionBusy]


@pytest.mark.parametrize(("count", "refused"), [(3, {0}), (3, {0, 2}), (3, set()), (2100, {2099}), (2100, set())])
def test_a_refused_batch_fails_no_other(store, count, refused):
    names = [str(n) for n in range(count)]
    writers = [Writer(store, name, lease) for name, lease in zip(names, store.acquire(names), strict=True)]
    answers = store.commit([w.batch(2, epoch=w.epoch + (n in refused)) for n, w in enumerate(writers)])
    assert kinds(answers) == [SessionBusy if n in refused else type(None) for n in range(count)]
    assert [store.read(name, 0, 9) for name in names] == [[] if n in refused else numbered(1, 2) for n in range(count)]


@pytest.mark.parametrize("events", [(), (b"1", b"[\n]")])
def test_a_malformed_batch_is_an_error_and_nothing_is_committed(store, events):
    with pytest.raises(StoreError, match="each on one line"):
        store.commit([Writer(store, "good").batch(), Writer(store, "bad").batch(events=events)])
    assert listed(store) == []


def test_two_batches_for_one_session_are_an_error(store):
    writer = Writer(store, "s")
    with pytest.raises(StoreError, match="one batch for each session"):
        store.commit([writer.batch(), writer.batch(first_seq=2)])


def test_a_page_is_exact_wherever_it_falls_among_the_commits(store):
    writer, neighbour = Writer(store, "s"), Writer(store, "t")
    for count in (1, 1, 5, 256, 257, 1, 1000, 2):
        writer.append(count)
        neighbour.append(events=(b"0",))
    log = numbered(1, writer.last_seq)
    for after in (0, 1, 2, 6, 7, 8, 262, 263, 264, 391, 520, 521, 1000, 1522, 1523, 1524, sys.maxsize):
        for limit in (0, 1, 2, 255, 256, 257, 1523, sys.maxsize):
            assert store.read("s", after, limit) == log[after : after + limit], (after, limit)


def test_events_come_back_byte_for_byte_whatever_their_size(store):
    events = ['"é\u2028\U0001f600"'.encode(), b'"%s"' % (b"x" * 3_000_000), b'"\\n"\r', b'"%s"' % (b"y" * 70_000), b"1"]
    Writer(store, "s").append(events=tuple(events))
    assert store.read("s", 0, 9) == events


def test_a_mark_stands_until_one_of_its_key_replaces_it(store):
    writer = Writer(store, "s")
    large = bytes(range(256)) * 12_000
    writer.append(marks=(("checkpoint", large), ("0", b"first"), ("", b"")))
    writer.append(marks=(("0", b"second"), ("0", b"third")))
    writer.append()
    Writer(store, "t").append(marks=(("0", b"another's"),))
    assert [store.mark("s", key) for key in ("checkpoint", "0", "", "absent")] == [large, b"third", b"", None]


def test_info_follows_the_commits(store):
    writer = Writer(store, "s")
    writer.append(2, time=0.0)
    assert store.info("s") == SessionInfo(session="s", status="idle", topology=None, events=2, created=0, updated=0)
    writer.append(status="waiting", topology="review", time=20.5)
    writer.append(time=1_700_000_000.1234567)
    assert store.info("s") == SessionInfo(
        session="s", status="waiting", topology="review", events=4, created=0, updated=1_700_000_000.1234567
    )
    assert store.sessions("") == [store.info("s")]


def test_a_session_with_no_events_is_not_listed(store):
    store.acquire(["s"])
    assert (listed(store), store.info("s")) == ([], None)


def test_sessions_are_listed_most_recently_updated_first(store):
    a, b, c = (Writer(store, name) for name in "abc")
    for time, writer in enumerate((a, b, c, b)):
        writer.append(time=float(time))
    assert listed(store) == ["b", "c", "a"]


def test_every_character_of_a_prefix_counts(store):
    names = [
        "",
        "%",
        "*",
        "0",
        "00",
        "A",
        "a",
        "a\0b",
        "a%",
        "a'\"",
        "a\\",
        "a_",
        "ab",
        "a\U0010ffffz",
        "é",
        "É",
        "[a]",
    ]
    for name in names:
        Writer(store, name).append()
    for prefix in [*names, "a\0", "a\U0010ffff", "_", "e"]:
        assert listed(store, prefix) == sorted(name for name in names if name.startswith(prefix)), prefix
    assert [store.info(name).session for name in names] == names


@pytest.mark.parametrize(("left", "shown"), [("running", "interrupted"), ("waiting", "waiting"), ("failed", "failed")])
def test_only_a_session_left_running_is_interrupted_once_its_lock_is_free(store, left, shown):
    Writer(store, "s").append(status=left)
    assert store.info("s").status == left
    store.release("s")
    assert (store.info("s").status, store.sessions("")[0].status) == (shown, shown)
    assert kinds(store.acquire(["s"])) == [Lease]


def test_deleting_removes_one_session_and_all_that_it_had(store):
    Writer(store, "kept").append(marks=(("k", b"kept"),))
    writer = Writer(store, "s")
    writer.append(3, status="failed", topology="old", marks=(("k", b"v"),))
    store.delete("s", writer.epoch)
    assert (listed(store), store.read("kept", 0, 9), store.mark("kept", "k")) == (["kept"], numbered(1, 1), b"kept")
    store.release("s")
    Writer(store, "s").append(time=5.0)
    assert (store.read("s", 0, 9), store.mark("s", "k")) == (numbered(1, 1), None)
    assert store.info("s") == SessionInfo(session="s", status="idle", topology=None, events=1, created=5, updated=5)


def test_no_lease_from_before_a_deletion_can_append_again(store):
    writer = Writer(store, "s")
    first = writer.batch()
    writer.append()
    store.delete("s", writer.epoch)
    assert kinds(store.commit([first])) == [SessionBusy]
    store.release("s")
    Writer(store, "s")
    assert kinds(store.commit([first])) == [SessionBusy]


def test_only_the_latest_epoch_may_delete(store):
    old = Writer(store, "s")
    old.append()
    store.release("s")
    Writer(store, "s")
    for session in ("s", "unknown"):
        with pytest.raises(SessionBusy):
            store.delete(session, old.epoch)
    assert store.read("s", 0, 9) == numbered(1, 1)


def test_closing_releases_every_lock_keeps_the_logs_and_may_be_repeated(store):
    Writer(store, "a").append(2)
    Writer(store, "b")
    store.close()
    store.close()
    assert [lease.last_seq for lease in store.acquire(["a", "b"])] == [2, 0]


def test_threads_may_take_turns(store):
    writer = Writer(store, "s")
    with ThreadPoolExecutor(1) as other:
        other.submit(writer.append).result()
    assert store.read("s", 0, 9) == numbered(1, 1)


def test_sessions_are_selected_by_status_and_a_dead_writers_count_as_interrupted(store):
    for session, status in {"live": "running", "dead": "running", "closed": "interrupted", "done": "completed"}.items():
        (lease,) = store.acquire([session])
        store.commit([Batch(session=session, epoch=lease.epoch, first_seq=1, events=(b"{}",), time=1, status=status)])
    store.release("dead")
    found = {status: [info.session for info in store.sessions("", status)] for status in ("running", "interrupted")}
    assert found == {"running": ["live"], "interrupted": ["closed", "dead"]}
    assert [info.session for info in store.sessions("d", "completed")] == ["done"]


def test_a_lock_holds_against_another_opener_until_it_is_released_or_its_store_is_closed(pair):
    one, other = pair
    assert isinstance(one, SharedStore)
    for session in "ab":
        Writer(one, session).append(status="running")
    other.release("a")
    assert (kinds(other.acquire(["a", "b"])), other.info("a").status) == ([SessionBusy, SessionBusy], "running")
    one.release("a")
    assert kinds(other.acquire(["a", "b"])) == [Lease, SessionBusy]
    one.close()
    assert [info.session for info in other.sessions("", "interrupted")] == ["b"]
    assert kinds(other.acquire(["b"])) == [Lease]


def test_the_ends_are_those_of_the_sessions_that_exist(pair):
    one, other = pair
    Writer(one, "a").append(3)
    Writer(one, 'é"\\').append()
    Writer(one, "unasked").append()
    assert (other.ends(["a", 'é"\\', "unknown"]), other.ends([])) == ({"a": 3, 'é"\\': 1}, {})


def test_mail_is_collected_once_oldest_first_and_only_for_the_addresses_given(pair):
    one, other = pair
    Writer(other, "s")
    mail = [("s", b"2"), ("\x01reply", bytes(range(256)) * 4000), ("s", b"")]
    for address, data in [("elsewhere", b"kept"), *mail]:
        one.post(address, data)
    assert (other.collect([]), other.collect({"s", "\x01reply"})) == ([], mail)
    assert one.collect({"s", "\x01reply", "elsewhere"}) == [("elsewhere", b"kept")]


@pytest.mark.parametrize("deleted", [False, True])
def test_a_sessions_mail_is_void_once_its_epoch_has_changed(pair, deleted):
    one, other = pair
    writer = Writer(one, "s")
    other.post("s", b"for the first owner")
    if deleted:
        one.delete("s", writer.epoch)
    one.release("s")
    Writer(one, "s")
    other.post("s", b"for the second")
    assert one.collect({"s"}) == [("s", b"for the second")]


def test_hints_may_be_turned_on_and_off_in_any_order(pair):
    one, other = pair
    for on in (False, True, True, False, False):
        one.hint(int, on)
        other.post("a", b"")
