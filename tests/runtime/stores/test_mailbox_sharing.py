"""Mailboxes that several processes change at once."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from mailbox_peer import at_once
from store_support import Writer, change, due_now, put, row, slow_on_sqlite, wait_for_lock_waiters
from support import WAIT

from tellask.actors.ports.mailbox import Edit


@slow_on_sqlite
def test_a_receipt_that_processes_race_for_is_done_once(shared, opened):
    store = opened(shared)
    for answers in zip(*at_once(shared, *[("race_for_receipts", 100)] * 2), strict=True):
        outcomes, positions = zip(*answers, strict=True)
        assert (sorted(outcomes), len(set(positions))) == (["done", "repeat"], 1)
    assert sum(info.messages for info in store.mailboxes("", "", 9)) == 100


@slow_on_sqlite
def test_processes_that_send_to_each_other_miss_no_message_keep_order_and_do_not_deadlock(shared, opened):
    store, others = opened(shared), {"a": "cb", "b": "ac", "c": "ba"}
    results = at_once(shared, *[("exchange", own, list(rest), 60) for own, rest in others.items()])
    for senders, received in zip(others.values(), results, strict=True):
        for sender in senders:
            assert [text for text in received if text[0] == sender] == [f"{sender} {n}" for n in range(60)]
    assert [(info.messages, info.due) for info in store.mailboxes("", "", 9)] == [(0, None)] * 3


@pytest.mark.postgres
@pytest.mark.parametrize("put_first", [True, False])
@pytest.mark.parametrize("rival", ["take", "unblock", "take answer", "delete"])
def test_an_edit_that_waited_for_a_mailbox_sees_what_was_committed_meanwhile(postgres, opened, rival, put_first):
    schema = f"waited_{rival.replace(' ', '_')}_{put_first:d}"
    url, topology = postgres.url(schema=schema), "" if rival == "take answer" else "t"
    one, other = opened(url), opened(url)
    writer = Writer(other, "a")
    (position,) = put(one, row(topology=topology))
    if rival == "unblock":
        change(one, take=(("a", position),), block=("a", "t", True))
    edit = Edit(block=("a", "t", False)) if rival == "unblock" else Edit(take=(("a", position),))
    calls = [
        lambda: put(one, row(topology=topology)),
        lambda: other.delete("a", writer.epoch) if rival == "delete" else writer.append(mailbox=edit),
    ]
    with ThreadPoolExecutor() as pool, postgres.connect() as gate, gate.transaction():
        gate.execute(f"SELECT FROM {schema}.mailboxes FOR UPDATE")
        futures = []
        for call in calls if put_first else reversed(calls):
            futures.append(pool.submit(call))
            wait_for_lock_waiters(postgres, len(futures))
    for future in futures:
        future.result(WAIT)
    left = len(one.rows("a", "message", None, 9))
    assert left == (2 if rival == "delete" else 1)  # Deleting leaves the messages to the session, which fails them.
    assert (due_now(other, 0, topology), [info.messages for info in one.mailboxes("", "", 9)]) == (["a"], [left])
