"""The requests to the store actor for one page of a count. A store that cannot count is listed."""

from collections import Counter
from collections.abc import Iterable

from ...message import Frozen
from ...ports.counting import CountingStore, MailboxCounts, Resting, counts_of
from ...ports.store import MailboxStore, SessionInfo, Store


class RunsByState(Frozen, frozen=True):
    counts: tuple[tuple[str | None, str, int], ...]
    """By topology and state, which is a status or `asleep`."""
    next: float | None = None


class CountingCall(Frozen, frozen=True):
    """Answered with what `call` gives, and the seconds for which that kept the store busy."""

    def call(self, store: Store, counting: CountingStore | None) -> object:
        raise NotImplementedError


class CountUnsettled(CountingCall, frozen=True):
    def call(self, store: Store, counting: CountingStore | None) -> RunsByState:
        if counting:
            return _by_state(counting.unsettled())
        # By session, since one may change its status between the two listings.
        found = {info.session: info for info in (*store.sessions("", "running"), *store.sessions("", "interrupted"))}
        return _by_state(found.values())


class CountResting(CountingCall, frozen=True):
    state: Resting
    before: float
    limit: int

    def call(self, store: Store, counting: CountingStore | None) -> RunsByState:
        if counting:
            page = counting.count_runs(self.state, self.before, self.limit)
            return RunsByState(tuple((topology, self.state, count) for topology, count in page.counts), page.next)
        # `CountUnsettled` has then listed those that are asleep.
        return _by_state(() if self.state == "asleep" else store.sessions("", self.state))


class CountMailboxes(CountingCall, frozen=True):
    after: str
    limit: int

    def call(self, store: Store, counting: CountingStore | None) -> MailboxCounts:
        if counting:
            return counting.count_mailboxes(self.after, self.limit)
        page = store.mailboxes("", self.after, self.limit) if isinstance(store, MailboxStore) else ()
        return counts_of(page, self.limit)


def _by_state(infos: Iterable[SessionInfo]) -> RunsByState:
    counts = Counter((info.topology, "asleep" if info.asleep else info.status) for info in infos)
    return RunsByState(tuple((*key, count) for key, count in counts.items()))
