"""A caller's handle on one run."""

from collections.abc import Callable
from typing import Any

from ..actors.errors import SystemClosed
from ..actors.kernel.future import Future
from ..actors.log.result import Ack, Result
from ..actors.message import Frozen
from ..actors.services.subscriber import FinalPage, Span
from ..actors.services.system import Subscribe
from ..actors.session.messages import AwaitStop, Cancel, Decide, Opened, Pause, Send, Ticket
from ..topology.values import encode
from . import arguments
from .subscription import Subscription

FINAL = ("completed", "failed", "cancelled")


class Run:
    """Safe from any thread or coroutine. Calls take effect in the order in which they are made.

    If the session refused the run, as with `SessionBusy`, every future of this handle fails with that error.
    """

    def __init__(
        self, ask: Callable[[Frozen], Future[Any]], session: str, ticket: Ticket, first_stop: Future[Result] | None
    ) -> None:
        self.session = session
        self._ask = ask
        self._ticket = ticket
        self._first_stop = first_stop
        self._steered = False
        self._latest_stop: Future[Result] | None = first_stop
        """What `result` still gives after the system has closed, unless a later call may have changed that."""

    def __repr__(self) -> str:
        return f"<tellask.Run in {self.session!r}>"

    def accepted(self) -> Future[Opened | None]:
        """Answers once the run is in the log, with its id as `.run` and the seq before its first as `.after`.

        It gives None if the run was cancelled before its turn came.
        """
        return self._ticket.opened

    def result(self) -> Future[Result]:
        """Answers when the run stops, in any status, and at once if it has."""
        if (first := self._first_stop) is not None:
            if first.done and (first.error or first.get().status in FINAL):
                return first
            if not (first.done or self._steered):
                return first
        known = self._latest_stop
        try:
            stop: Future[Result] = self._ask(AwaitStop(self.session, self._ticket))
        except SystemClosed:
            if known is None:
                raise
            return known
        if (
            known is not None
            and known.done
            and not known.error
            and known.get().status == "interrupted"
            and known.get().error
        ):
            stop = _keeping_the_cause(stop, known.get())
        self._latest_stop = stop
        return stop

    def events(self, *, tokens: bool = False, after: int = 0, reasoning: bool = False) -> Subscription:
        """The run's events from its start, or after a seq, until it stops.

        With `tokens` it also gives streamed text, and with `reasoning` the reasoning that models let be read.
        """
        farewell: Future[FinalPage] = Future()
        span = Span(self._ticket.opened, self.result())
        message = Subscribe(self.session, arguments.count(after, "after"), farewell, span, tokens, reasoning)
        return Subscription(self._ask(message), farewell)

    def send(self, data: object, to: str | None = None, *, request_id: str | None = None) -> Future[Ack]:
        """Put a message in an agent's queue. `to` may be left out when only one agent can take it.

        Repeating a `request_id` in a run sends nothing, and gives the first message's `Ack`.
        """
        id = None if request_id is None else arguments.identifier(request_id, "a request id")
        return self._steer(Send(self.session, self._ticket, encode(data, "the message"), arguments.text(to, "to"), id))

    def approve(self, id: str, by: str | None = None) -> Future[Ack]:
        """Let a tool call run. Saying it twice does nothing."""
        return self._decide(id, True, by, None)

    def deny(self, id: str, reason: str | None = None, by: str | None = None) -> Future[Ack]:
        """Refuse a tool call. The model is told the reason."""
        return self._decide(id, False, by, reason)

    def pause(self, reason: str | None = None) -> Future[None]:
        """Begin no new effect, and stop once those in flight have finished.

        The pause is durable only once `result` says `paused`.
        An interrupted run becomes paused, so that no server resumes it. The reason becomes the result's `error`.
        """
        return self._steer(Pause(self.session, self._ticket, arguments.text(reason, "the reason")))

    def cancel(self) -> Future[None]:
        """Stop now, for good. The future answers once the run's end is committed, and fails if the store does."""
        return self._steer(Cancel(self.session, self._ticket))

    def _decide(self, id: str, approved: bool, by: str | None, reason: str | None) -> Future[Ack]:
        id, by, reason = (
            arguments.identifier(id, "an approval's id"),
            arguments.text(by, "by"),
            arguments.text(reason, "the reason"),
        )
        return self._steer(Decide(self.session, self._ticket, id, approved, by, reason))

    def _steer(self, command: Frozen) -> Future[Any]:
        self._steered = True
        answer = self._ask(command)
        self._latest_stop = None
        return answer


def _keeping_the_cause(stop: Future[Result], known: Result) -> Future[Result]:
    """A store's failure is not in the log, so it stands until the log shows that the run has moved on."""
    kept: Future[Result] = Future()

    def choose() -> None:
        kept.resolve(known if stop.error or stop.get().status == "interrupted" else stop.get())

    stop.on_done(choose)
    return kept
