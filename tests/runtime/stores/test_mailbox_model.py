"""Every store's mailboxes against a model that keeps its rows in one list."""

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from msgspec.structs import replace
from store_support import Writer, row

from tellask.actors.ports.mailbox import Due, Edit, MailboxInfo, Request

OWNED, ANSWERS = ["a", "ab", "b"], "c"
ADDRESSES = [*OWNED, ANSWERS]
KINDS = ["signal", "message", "failed"]
NAMES = ["n", "0"]

times = st.sampled_from([0, 0, 1, 1.5, 3])
topologies = st.sampled_from(["t", "t", "t", "u"])
addresses = st.sampled_from(ADDRESSES)


@st.composite
def rows(draw):
    address = draw(addresses)
    return row(
        address,
        draw(st.binary(max_size=2)),
        draw(st.sampled_from(["message", *KINDS])),
        "" if address == ANSWERS else draw(topologies),
        due=draw(times),
        name=draw(st.sampled_from([None, None, *NAMES])),
    )


def tuples_of(items, most=2):
    return st.lists(items, max_size=most).map(tuple)


class Model:
    def __init__(self):
        self.rows = []
        self.topologies = {}
        self.blocked = set()
        self.receipts = {}

    def of(self, address, kind=None, name=...):
        found = [r for r in self.rows if r.address == address and kind in (None, r.kind) and name in (..., r.name)]
        return [replace(r, topology=self.topologies[address]) for r in sorted(found, key=lambda r: (r.due, r.position))]

    def drop(self, condition):
        kept = [r for r in self.rows if not condition(r)]
        dropped, self.rows = len(self.rows) - len(kept), kept
        if not self.of(ANSWERS):
            self.topologies.pop(ANSWERS, None)
        return dropped

    def refusal(self, request):
        if len(request.edit.put) == 1:
            (new,) = request.edit.put
            same = self.of(new.address, name=new.name) if new.name else []
            if request.receipt and (new.address, request.receipt[0]) in self.receipts:
                return "repeat", self.receipts[new.address, request.receipt[0]][0]
            if request.if_absent and same:
                return "repeat", same[0].position
            others = [r for r in self.of(new.address, "message") if r not in same]
            if request.max_messages is not None and len(others) >= request.max_messages:
                return "full", 0
        return None if set(request.edit.take) <= {(r.address, r.position) for r in self.rows} else ("gone", 0)

    def apply(self, edit, positions):
        self.drop(lambda r: (r.address, r.position) in edit.take)
        removed = self.drop(lambda r: (r.address, r.name) in edit.remove)
        for new in edit.put:
            self.drop(lambda r, new=new: new.name and (r.address, r.name) == (new.address, new.name))
            self.rows.append(replace(new, position=next(positions)))
            self.topologies[new.address] = new.topology
        if edit.block:
            address, self.topologies[edit.block[0]], blocked = edit.block
            (self.blocked.add if blocked else self.blocked.discard)(address)
        return removed

    def info(self, address):
        if address not in self.topologies:
            return None
        messages, blocked = self.of(address, "message"), address in self.blocked
        return MailboxInfo(
            address=address,
            topology=self.topologies[address],
            messages=len(messages),
            failed=len(self.of(address, "failed")),
            blocked=blocked,
            due=min((r.due for r in self.of(address, "signal") + ([] if blocked else messages)), default=None),
        )


class Machine(RuleBasedStateMachine):
    """It relies on one thing that the protocol does not promise: a lone writer gets the positions 1, 2, 3 and so on."""

    def __init__(self, store):
        super().__init__()
        self.store = store
        self.model = Model()
        self.latest = 0
        self.writers = {address: Writer(store, address) for address in OWNED}

    def teardown(self):
        self.store.close()

    def positions(self):
        while True:
            self.latest += 1
            yield self.latest

    def edits(self, put=None):
        present = [(r.address, r.position) for r in self.model.rows]
        return st.builds(
            Edit,
            take=tuples_of(st.sampled_from([*present, *present, ("a", self.latest)])) | st.just(()),
            remove=tuples_of(st.tuples(addresses, st.sampled_from(NAMES))),
            put=tuples_of(rows(), 3) if put is None else put,
            block=st.none() | st.tuples(st.sampled_from(OWNED), topologies, st.booleans()),
        )

    @rule(data=st.data())
    def edit(self, data):
        conditional = st.builds(
            Request,
            edit=self.edits(st.tuples(rows())),
            receipt=st.none() | st.tuples(st.sampled_from(NAMES), times),
            if_absent=st.booleans(),
            max_messages=st.none() | st.integers(0, 3),
        )
        requests = data.draw(tuples_of(conditional | st.builds(Request, edit=self.edits()), 4))
        for request, answer in zip(requests, self.store.edit(requests), strict=True):
            if refusal := self.model.refusal(request):
                expected = (*refusal, 0)
            else:
                removed = self.model.apply(request.edit, self.positions())
                expected = ("done", self.latest if request.edit.put else 0, removed)
                if request.receipt:
                    self.model.receipts[request.edit.put[0].address, request.receipt[0]] = (
                        self.latest,
                        request.receipt[1],
                    )
            assert (answer.outcome, answer.position, answer.removed) == expected

    @rule(data=st.data(), sessions=st.lists(st.sampled_from(OWNED), unique=True), stale=st.sampled_from(ADDRESSES))
    def commit(self, data, sessions, stale):
        writers = [self.writers[session] for session in sessions]
        batches = [
            w.batch(mailbox=data.draw(self.edits() | st.none()), epoch=w.epoch + (w.session == stale)) for w in writers
        ]
        for writer, batch, answer in zip(writers, batches, self.store.commit(batches), strict=True):
            edit = batch.mailbox or Edit()
            assert (answer is None) == (writer.session != stale and not self.model.refusal(Request(edit=edit)))
            if answer is None:
                self.model.apply(edit, self.positions())
                writer.last_seq += 1
            assert len(self.store.read(writer.session, 0, 999)) == writer.last_seq

    @rule(address=st.sampled_from(OWNED))
    def delete(self, address):
        self.store.delete(address, self.writers[address].epoch)
        self.store.release(address)
        self.writers[address] = Writer(self.store, address)
        self.model.drop(lambda r: r.address == address and r.kind != "message")
        if not any(r.address == address for r in self.model.rows):
            self.model.topologies.pop(address, None)
        self.model.blocked.discard(address)
        self.model.receipts = {key: value for key, value in self.model.receipts.items() if key[0] != address}

    @rule(now=times, before=times)
    def expire(self, now, before):
        assert not self.store.expire(now, before)
        self.model.drop(lambda r: r.address == ANSWERS and r.kind != "failed" and r.due < before)
        self.model.receipts = {key: value for key, value in self.model.receipts.items() if value[1] > now}

    @rule(now=times, limits=st.tuples(*[st.integers(0, 3)] * len(ADDRESSES)), size=st.integers(1, 3))
    def look(self, now, limits, size):
        wanted = list(zip(ADDRESSES, limits, strict=True))
        for (address, limit), found in zip(wanted, self.store.peek(wanted, now), strict=True):
            signals, messages = ([r for r in self.model.of(address, kind) if r.due <= now] for kind in KINDS[:2])
            assert (
                found == signals + [r for r in messages if not r.due][:limit] + [r for r in messages if r.due][:limit]
            )
            assert [self.store.find(address, n) for n in NAMES] == [
                [*self.model.of(address, name=n), None][0] for n in NAMES
            ]
            for kind in KINDS:
                left, after = self.model.of(address, kind), None
                while page := self.store.rows(address, kind, after, size):
                    assert page == left[:size]
                    left, after = left[size:], (page[-1].due, page[-1].position)
                assert not left
        infos = list(filter(None, map(self.model.info, ADDRESSES)))
        for prefix, after in ("", ""), ("a", ""), ("a", "a"), ("b", "a"), ("", "ab"), ("a", "b"):
            expected = [info for info in infos if info.address.startswith(prefix) and info.address > after]
            assert self.store.mailboxes(prefix, after, size) == expected[:size]
        for topology in "t", "u", "":
            every = sorted((i.due, i.address) for i in infos if i.topology == topology and i.due is not None)
            left, after = [entry for entry in every if entry[0] <= now], None
            upcoming = min((due for due, _ in every if due > now), default=None)
            while True:
                page, left = left[:size], left[size:]
                cursor = page[-1] if page else after
                assert self.store.due(topology, now, after, size) == Due(tuple(page), not left, cursor, upcoming)
                if not page:
                    break
                after = cursor

    @invariant()
    def the_summaries_are_exact(self):
        assert self.store.mailbox(ADDRESSES) == list(map(self.model.info, ADDRESSES))


@pytest.mark.parametrize(
    ("new_store", "examples"),
    [
        ("memory", 10),
        ("sqlite", 10),
        pytest.param("memory", 60, marks=pytest.mark.slow),
        pytest.param("sqlite", 60, marks=pytest.mark.slow),
        pytest.param("postgres", 25, marks=pytest.mark.postgres),
    ],
    indirect=["new_store"],
)
def test_a_store_does_what_the_model_does(new_store, examples):
    options = settings(
        max_examples=examples,
        stateful_step_count=25,
        deadline=None,
        derandomize=True,
        database=None,
        phases=[Phase.generate],  # Shrinking takes minutes, since each try needs a new store.
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Machine(new_store()), settings=options)
