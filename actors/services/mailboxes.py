"""The actor that groups the frequent calls on mailboxes, so that many senders or sessions share one."""

from collections import Counter
from typing import Any, Generic, TypeVar

from ..errors import StoreError
from ..kernel.actor import Ref, Service, Stop, Wake, ask
from ..kernel.dispatcher import Kernel
from ..kernel.future import Future
from ..message import Frozen
from ..ports.mailbox import Request
from .mailbox_calls import EditAll, GetMailboxes, PeekAll

T = TypeVar("T")

MAX_GROUP = 1000


class EditMailbox(Frozen, frozen=True, gc=False):
    """Answered with `Applied`. Edits are made in the order in which they arrive."""

    request: Request


class Peek(Frozen, frozen=True, gc=False):
    """Answered with the rows that are due."""

    address: str
    limit: int


class Reserve(Frozen, frozen=True, gc=False):
    """Answered with whether the mailbox has room for one more message. If so, that room is kept until `Unreserve`."""

    address: str
    max_messages: int


class Unreserve(Frozen, frozen=True, gc=False):
    """The message has been committed, or never will be."""

    address: str


class _Group(Generic[T]):
    """One call is under way at a time, and the next takes all that has gathered meanwhile."""

    def __init__(self) -> None:
        self.waiting: list[tuple[T, Future[Any]]] = []
        self.sent: list[tuple[T, Future[Any]]] = []
        self.answers: Future[tuple[Any, ...]] = Future()

    def take(self) -> list[T]:
        if self.sent:
            return []
        self.sent = self.waiting[:MAX_GROUP]
        del self.waiting[:MAX_GROUP]
        return [item for item, _ in self.sent]

    def finish(self) -> list[tuple[T, Future[Any], Any]]:
        """Each request of a call that has been answered, with its reply and its part of the answer."""
        if not (self.sent and self.answers.done):
            return []
        sent, self.sent = self.sent, []
        if error := self.answers.error:
            for _, reply in sent:
                reply.fail(type(error)(*error.args))
            return []
        return [(*pair, answer) for pair, answer in zip(sent, self.answers.get(), strict=True)]


class Mailboxes(Service):
    def __init__(self, kernel: Kernel, parent: Ref, store: Ref) -> None:
        super().__init__(kernel, parent)
        self._store = store
        self._edits, self._peeks, self._reserves = _Group[Request](), _Group[Peek](), _Group[Reserve]()
        self._reserved: Counter[str] = Counter()
        self._uncounted: dict[str, int] = {}
        """The reservations that were open when the store was asked, and so may be missing from its counts."""
        self._is_woken = False

    def on_receive(self, message: Frozen) -> None:
        match message:
            case EditMailbox(request):
                self._edits.waiting.append((request, self.defer()))
            case Peek():
                self._peeks.waiting.append((message, self.defer()))
            case Reserve():
                self._reserves.waiting.append((message, self.defer()))
            case Unreserve(address):
                self._reserved[address] -= 1
                if not self._reserved[address]:
                    del self._reserved[address]
                return
            case Wake():
                self._is_woken = False
                self._answer()
                self._send()
                return
            case Stop():
                self.terminate()
                return
        if not self._is_woken:
            self._is_woken = True
            self.tell_self(Wake())

    def clean_up(self) -> None:
        for group in (self._edits, self._peeks, self._reserves):
            for _, reply in (*group.sent, *group.waiting):
                reply.fail(self.kernel.closed_error())

    def _answer(self) -> None:
        for _, reply, answer in (*self._edits.finish(), *self._peeks.finish()):
            reply.fail(StoreError(answer)) if isinstance(answer, str) else reply.resolve(answer)
        for request, reply, info in self._reserves.finish():
            address = request.address
            if has_room := (info.messages if info else 0) + self._uncounted[address] < request.max_messages:
                self._uncounted[address] += 1
                self._reserved[address] += 1
            reply.resolve(has_room)

    def _send(self) -> None:
        if peeks := self._peeks.take():
            self._call(self._peeks, PeekAll(tuple((each.address, each.limit) for each in peeks), self.kernel.now()))
        if reserves := self._reserves.take():
            self._uncounted = {each.address: self._reserved[each.address] for each in reserves}
            self._call(self._reserves, GetMailboxes(tuple(each.address for each in reserves)))
        if edits := self._edits.take():
            self._call(self._edits, EditAll(tuple(edits)))

    def _call(self, group: _Group[Any], message: Frozen) -> None:
        group.answers = ask(self._store, message)
        self.tell_when_done(group.answers, Wake())
