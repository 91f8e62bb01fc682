"""A caller's handle on one entity."""

from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, Self

from msgspec.structs import asdict

from ..actors.errors import Refused, UnknownSession
from ..actors.kernel.dispatcher import Kernel
from ..actors.kernel.future import Future, mapped
from ..actors.log import mail
from ..actors.log.addresses import Address
from ..actors.log.mail import EntityMessage
from ..actors.log.result import Ack, Result
from ..actors.log.state import first_state
from ..actors.message import Frozen
from ..actors.ports.mailbox import MailboxInfo, Row, RowKind
from ..actors.secrets.secrets import Secrets
from ..actors.services.mailbox_calls import ListRows
from ..actors.services.senders import RemoveMessage, Resend, SendMessage
from ..actors.services.system import ReadStatus
from ..actors.session.mailbox.outbox import scheduled
from ..topology import timing
from ..topology.errors import ShapeError
from ..topology.topology import Topology
from ..topology.values import decode
from .arguments import count, identifier


class EntityInfo(Frozen, frozen=True, kw_only=True):
    """An entity at a glance: `busy` with an unfinished run, and next `due` at that time, or with 0, now."""

    session: str
    tenant: str | None
    topology: str
    entity: str
    key: str
    pending: int
    failed: int
    busy: bool
    due: float | None

    @classmethod
    def of(cls, info: MailboxInfo) -> Self:
        address = Address.of(info.address)
        assert address is not None
        where = asdict(address) | {"session": info.address}
        return cls(**where, pending=info.messages, failed=info.failed, busy=info.blocked, due=info.due)


class EntityRef:
    """Safe from any thread or coroutine. Messages that are sent through one system arrive in the order of the calls."""

    def __init__(
        self, ask: Callable[[Frozen], Future[Any]], kernel: Kernel, topology: Topology, to: Address, secrets: Secrets
    ) -> None:
        self.entity = to.entity
        self.key = to.key
        self.session = to.session
        """The id of its session, for `status`, `events`, `attach`, `cancel` and `delete`."""
        self._ask = ask
        self._kernel = kernel
        self._topology = topology
        self._address = to
        self._secrets = secrets

    def __repr__(self) -> str:
        return f"<tellask.EntityRef {self._address}>"

    def tell(
        self,
        message: object = None,
        *,
        request_id: str | None = None,
        after: float | timedelta | None = None,
        at: datetime | float | None = None,
        cron: str | None = None,
        timezone: str | None = None,
        name: str | None = None,
    ) -> Future[Ack]:
        """Put a message in the mailbox, for now, for later, or for each tick of a cron line.

        A `name` replaces the pending message of that name. A repeated `request_id` gives the first `Ack`.
        """
        try:
            when = timing.checked(after, at, cron, timezone, name)
        except ValueError as error:
            raise Refused(str(error)) from None
        return self._send(scheduled(first := self._message(message, request_id, "tell"), *when), first.due, request_id)

    def ask(
        self, message: object = None, *, request_id: str | None = None, timeout: float | timedelta | None = None
    ) -> Future[Any]:
        """The handler's output, or `CallError`. A `timeout` gives `TimeoutError`, and leaves the message to be handled.

        A repeated `request_id` gives the first answer.
        """
        try:
            seconds = timing.seconds(timeout, "the timeout")
        except ValueError as error:
            raise Refused(str(error)) from None
        first = self._message(message, request_id, "ask")
        return self._send(first, first.due, request_id, is_ask=True, timeout=seconds)

    def unschedule(self, name: str) -> Future[bool]:
        """Remove the pending message of that name, and say whether there was one."""
        return self._ask(RemoveMessage(self._address, mail.given_name(identifier(name, "a message's name"))))

    def state(self) -> Future[dict[str, Any]]:
        """The state after the last message that completed. This reads the store, and waits for no message."""
        defaults = {key: decode(value) for key, value in first_state({}, self._topology.state, {}).items()}
        local = {key for key, spec in self._topology.state.items() if spec.scope == "run"}

        def state(result: Future[Result]) -> dict[str, Any]:
            stored = {} if isinstance(result.error, UnknownSession) else result.get().state
            return {key: value for key, value in (defaults | stored).items() if key not in local}

        return mapped(self._ask(ReadStatus(self.session)), state)

    def pending(self, limit: int = 1000) -> Future[list[EntityMessage]]:
        """The messages in the mailbox: first those that were sent for at once, and then the others by `due`."""
        return self._list("message", limit)

    def failed(self, limit: int = 1000) -> Future[list[EntityMessage]]:
        """The tells whose runs failed or were cancelled, oldest first, each with its `error`."""
        return self._list("failed", limit)

    def resend(self, id: str) -> Future[Ack]:
        """Put a failed message back at the end of the mailbox. What it had sent to others is not sent again."""
        return self._ask(Resend(self._address, identifier(id, "a message's id")))

    def discard(self, id: str) -> Future[bool]:
        """Drop a failed message, and say whether there was one."""
        return self._ask(RemoveMessage(self._address, mail.failed_name(identifier(id, "a message's id"))))

    def _message(self, message: object, request_id: str | None, verb: str) -> EntityMessage:
        self._secrets.check_identifier(request_id, "a request id")
        data = self._secrets.mask(self._topology.readers.encode_input(self.entity, message, "the message"))
        handler = self._topology.entities[self.entity].agent
        try:
            if shape := self._topology.inputs.get(handler):
                shape.decode(data)
        except ShapeError as error:
            raise Refused(f"the message does not fit the annotation of {handler!r}: {error}") from None
        if request_id is None:
            id = f"{self._kernel.random.getrandbits(96):024x}"
        else:
            id = mail.derived_id(verb, identifier(request_id, "a request id"))
        return EntityMessage(id=id, entity=self.entity, key=self.key, due=self._kernel.now(), data_json=data)

    def _send(self, message: EntityMessage, now: float, request_id: str | None, **options: Any) -> Future[Any]:
        limit = self._topology.entities[self.entity].max_mailbox
        return self._ask(SendMessage(self._address, message, now, limit, request_id is not None, **options))

    def _list(self, kind: RowKind, limit: int) -> Future[list[EntityMessage]]:
        rows: Future[tuple[Row, ...]] = self._ask(ListRows(self.session, kind, None, count(limit, "limit")))
        return mapped(rows, lambda found: [mail.message_of(row) for row in found.get()])
