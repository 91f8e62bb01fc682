"""A caller's handle on one run."""

import itertools
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from ..actors.agents.activation import RunConfig
from ..actors.errors import Refused, SystemClosed
from ..actors.kernel.actor import Ref, tell
from ..actors.kernel.future import Future, copy_of, value_of
from ..actors.log.content import parts_of_result
from ..actors.log.result import Ack, Result
from ..actors.message import Frozen
from ..actors.session.messages import (
    Attach,
    AwaitAccepted,
    AwaitStop,
    Cancel,
    Control,
    Decide,
    ForgetHandle,
    Handle,
    Opened,
    Pause,
    Resume,
    Send,
    Start,
)
from ..topology.values import NULL, encode
from . import arguments
from .subscription import Subscription, new_request

FINAL = ("completed", "failed", "cancelled")
_ids = itertools.count()


def new_handle(config: RunConfig) -> Handle:
    return Handle(config, next(_ids))


class _HandleInUse:
    """The session keeps a handle's id until the last reference to this is dropped.

    A `Run` drops its reference when the run is accepted. A thread that is sending a command holds another, so
    `ForgetHandle` cannot overtake a command that names the id.
    """

    def __init__(self, system: Ref, message: ForgetHandle) -> None:
        self._forget = partial(tell, system, message)

    def __del__(self) -> None:
        self._forget()


class Run:
    """Safe from any thread or coroutine. Calls take effect in the order in which they are made.

    If the session refused the run, as with `SessionBusy`, every future of this handle fails with that error.
    """

    def __init__(self, ask: Callable[[Frozen], Future[Any]], system: Ref, command: Start | Resume | Attach) -> None:
        session, handle = command.session, command.handle
        assert handle.id is not None
        self.session = session
        self._ask = ask
        self._system = system
        self._handle = handle
        self._steered = False
        self._in_use: _HandleInUse | None = _HandleInUse(system, ForgetHandle(session, handle.id))
        self._accepted: Future[Opened | None] = ask(
            command if isinstance(command, Attach) else AwaitAccepted(session, handle)
        )
        accepted = self._accepted
        accepted.on_done(partial(setattr, self, "_in_use", None))
        first: Future[Result] | None = None if isinstance(command, Attach) else ask(command)
        if first is not None:  # A closing system may refuse the command, and its session then never sees it.
            first.on_done(lambda: accepted.fail(first.error) if first.error else None)
        self._first_stop = first
        self._latest_stop = first
        """What `result` still gives after the system has closed, unless a later call may have changed that."""

    def __repr__(self) -> str:
        return f"<tellask.Run in {self.session!r}>"

    def accepted(self) -> Future[Opened | None]:
        """Answers once the run is in the log, with its id as `.run` and the seq before its first as `.after`.

        It gives None if the run was cancelled before its turn came.
        """
        return copy_of(self._accepted)

    def result(self) -> Future[Result]:
        """Answers when the run stops, in any status, and at once if it has. A run that sleeps has not stopped."""
        stop: Future[Result] = Future()
        (halt := self._halt()).on_done(partial(self._wait_through_sleep, stop, halt, None))
        return stop

    def _wait_through_sleep(self, stop: Future[Result], halt: Future[Result], asleep: Future[Result] | None) -> None:
        if halt.error is None and halt.get().status == "running":
            with suppress(SystemClosed):
                later = self._latest_stop = self._control(AwaitStop, True)
                later.on_done(partial(self._wait_through_sleep, stop, later, halt))
                return
        (asleep if asleep and isinstance(halt.error, SystemClosed) else halt).pipe(stop)

    def _halt(self) -> Future[Result]:
        """Answers when the run stops or falls asleep."""
        first = self._first_stop
        if first and ((first.error or first.get().status in FINAL) if first.done else not self._steered):
            return copy_of(first)
        known = self._latest_stop
        try:
            stop: Future[Result] = self._control(AwaitStop)
        except SystemClosed:
            if known is None:
                raise
            return copy_of(known)
        if known and (last := value_of(known)) and last.status == "interrupted" and last.error:
            stop = _keeping_the_cause(stop, last)
        self._latest_stop = stop
        return stop

    def events(self, *, tokens: bool = False, after: int = 0, reasoning: bool = False) -> Subscription:
        """The run's events from its start, or after a seq, until it stops.

        With `tokens` it also gives streamed text, and with `reasoning` the reasoning that models let be read.
        """
        stop, request = self.result(), new_request(self.session, after, tokens, reasoning, for_run=True)
        return Subscription(self._system, request, self._ask(request), (self._accepted, stop))

    def send(self, data: object, to: str | None = None, *, request_id: str | None = None) -> Future[Ack]:
        """Put a message in an agent's queue. `to` may be left out when only one agent can take it.

        Repeating a `request_id` in a run sends nothing, and gives the first message's `Ack`.
        """
        id = None if request_id is None else arguments.identifier(request_id, "a request id")
        return self._steer(Send, encode(data, "the message"), arguments.text(to, "to"), id)

    def approve(self, id: str, by: str | None = None, *, args: Mapping[str, object] | None = None) -> Future[Ack]:
        """Let a tool call run. Saying it twice does nothing.

        `args` replace all of the model's arguments. If they do not fit the tool, this fails and the call still waits.
        """
        if not isinstance(args, Mapping | None):
            raise Refused(f"`args` must be a mapping from the tool's parameters to values, not {args!r:.80}")
        return self._decide(id, True, by, None, encode(args if args is None else dict(args), "`args`"))

    def answer(self, id: str, result: object, by: str | None = None) -> Future[Ack]:
        """Give the result of a call to one of the run's `tools`: anything that a tool may return."""
        return self._decide(id, True, by, None, NULL, parts_of_result(result))

    def deny(self, id: str, reason: str | None = None, by: str | None = None) -> Future[Ack]:
        """Refuse a tool call. The model is told the reason."""
        return self._decide(id, False, by, reason)

    def pause(self, reason: str | None = None) -> Future[None]:
        """Begin no new effect, and stop once those in flight have finished.

        The pause is durable only once `result` says `paused`.
        An interrupted run becomes paused, so that no server resumes it. The reason becomes the result's `error`.
        """
        return self._steer(Pause, arguments.text(reason, "the reason"))

    def cancel(self) -> Future[None]:
        """Stop now, for good. The future answers once the run's end is committed, and fails if the store does."""
        return self._steer(Cancel)

    def _decide(self, id: str, approved: bool, by: str | None, reason: str | None, *more: object) -> Future[Ack]:
        id, by, reason = (
            arguments.identifier(id, "an approval's id"),
            arguments.text(by, "by"),
            arguments.text(reason, "the reason"),
        )
        return self._steer(Decide, id, approved, by, reason, *more)

    def _steer(self, kind: Callable[..., Control], *fields: object) -> Future[Any]:
        self._steered = True
        answer = self._control(kind, *fields)
        self._latest_stop = None
        return answer

    def _control(self, kind: Callable[..., Control], *fields: object) -> Future[Any]:
        in_use, accepted = self._in_use, self._accepted
        if in_use is not None:
            return self._ask(kind(self.session, self._handle, *fields))
        # With no `opened`, the command has no effect. It is still sent, so that a closed system raises.
        handle = Handle(self._handle.config, None, value_of(accepted))
        answer = self._ask(kind(self.session, handle, *fields))
        return copy_of(accepted) if accepted.error else answer


def _keeping_the_cause(stop: Future[Result], known: Result) -> Future[Result]:
    """A store's failure is not in the log, so it stands until the log shows that the run has moved on."""
    kept: Future[Result] = Future()

    def choose() -> None:
        kept.resolve(known if stop.error or stop.get().status == "interrupted" else stop.get())

    stop.on_done(choose)
    return kept
