"""The commands that a session has not served yet, in order, and the runs that wait for their turn."""

from collections import deque
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from ..errors import Refused
from ..kernel.future import Future
from ..log.result import Result
from .messages import AwaitStop, Cancel, Command, Control, Opened, Pause, Resume, Start


class PendingCommand(Struct, eq=False):
    """A command, its reply, and what the session has found out about it so far."""

    command: Command
    reply: Future[Any]
    since: float
    accepted: Future[Opened | None] | None = None
    """Says which run the command's handle is for."""
    run: str | None = None
    """The run that a `Control` is for. None is the session's last run."""
    followers: list["PendingCommand"] = []
    """The commands that came for this run while it waited for its turn."""
    has_turn: bool = False
    lookup: tuple[object, Future[Any]] | None = None
    """A read of the store for this command, and the key under which it is valid."""
    has_hosts_config: bool = False
    reuse_check: Future[None] | None = None
    relayed: bool = False
    retried: bool = False


class CommandQueue:
    def __init__(self, wake: Callable[[], None]) -> None:
        self.stash: deque[PendingCommand] = deque()
        self._runs: dict[Future[Any] | None, PendingCommand] = {}
        """Each `Start` and `Resume` that waits for its turn, by its `accepted`. Under None is a `Deliver`."""
        self._current: tuple[PendingCommand, Future[Any]] | None = None
        self._wake = wake

    def __bool__(self) -> bool:
        return bool(self._current or self.stash or self._runs)

    @property
    def has_work(self) -> bool:
        """Whether a command waits for anything but the end of the live run."""
        return bool(self._current or self.stash)

    def add_run(self, call: PendingCommand) -> None:
        self._runs[call.accepted] = call

    def wait(self, call: PendingCommand, until: Future[Any]) -> None:
        """Serve this command again when the future is done, and no other before then."""
        self._current = call, until
        until.on_done(self._wake)

    def retry(self, call: PendingCommand) -> None:
        self.stash.appendleft(call)
        self._wake()

    def next(self, *, may_start: bool) -> PendingCommand | None:
        """The next command to serve, if any is ready. With `may_start`, the run that has waited longest is first."""
        while True:
            if self._current:
                call, until = self._current
                if not until.done:
                    return None
                self._current = None
            elif may_start and self._runs:
                call = self._runs.pop(next(iter(self._runs)))
                call.has_turn = True
                self.stash.extendleft(reversed(call.followers))
            elif self.stash:
                call = self.stash.popleft()
            else:
                return None
            if not isinstance(call.command, Control) or self._find_run(call):
                return call

    def _find_run(self, call: PendingCommand) -> bool:
        """Set `call.run` from its handle. False if the command has to wait for that, or has been answered."""
        accepted = call.accepted
        if accepted is None:
            return True
        if queued := self._runs.get(accepted):
            if not isinstance(call.command, Cancel):
                queued.followers.append(call)
            elif isinstance(queued.command, Start):
                self._withdraw(queued.command.run)
                call.reply.resolve(None)
            else:
                call.accepted = None  # A resume is for the last run, whether or not its turn has come.
                return True
        elif not accepted.done:
            self.wait(call, accepted)
        elif accepted.error:
            call.reply.fail(accepted.error)
        elif opened := accepted.get():
            call.run = opened.run
            return True
        else:
            _answer_withdrawn(call)
        return False

    def _withdraw(self, run: str) -> None:
        """Drop a new run before it reaches the log, along with any repeats of its request id."""
        for accepted, call in list(self._runs.items()):
            if accepted and isinstance(call.command, Start) and call.command.run == run:
                del self._runs[accepted]
                accepted.resolve(None)
                for withdrawn in (call, *call.followers):
                    _answer_withdrawn(withdrawn)


def _answer_withdrawn(call: PendingCommand) -> None:
    match call.command:
        case Start() | Resume() | AwaitStop():
            call.reply.resolve(Result(session=call.command.session, run=None, status="cancelled"))
        case Pause() | Cancel():
            call.reply.resolve(None)
        case _:
            call.reply.fail(Refused("the run was cancelled before it began"))
