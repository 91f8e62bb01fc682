"""A person's answers to a run: from the options of `tellask resume`, or asked for on a terminal."""

import getpass
import select
import sys
from contextlib import suppress
from typing import Self

import click
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...actors.errors import Refused
from ...actors.log.folds.run import RunRecord
from ...actors.log.result import Result, Wait
from ...actors.session import inputs
from ...actors.session.messages import Decide
from ...topology.topology import Topology
from ...topology.values import NULL, Json, decode, encode
from ..arguments import text
from ..run import Run
from .text import inert, wait_line


class Answers(Struct, frozen=True, kw_only=True):
    approve: tuple[tuple[str, Json], ...] = ()
    """Each id with its edited arguments, or null."""
    deny: tuple[tuple[str, str | None], ...] = ()
    """Each id with its reason."""
    send: tuple[str, ...] = ()
    to: str | None = None

    def __bool__(self) -> bool:
        return bool(self.approve or self.deny or self.send)

    def checked(self, topology: Topology, session: str, record: RunRecord) -> Self:
        """Raise now what the session would refuse later, when the resumed run would already have begun work."""
        if both := [id for id, _ in self.deny if id in dict(self.approve)]:
            raise Refused(f"the call {both[0]} cannot be both approved and denied")
        for words in (*self.send, *(reason for _, reason in self.deny)):
            text(words, "the text of --send or --reason")
        for id, args in self.approve:
            inputs.decision(record, topology, Decide(session, None, id, True, None, None, args))
        for id, _ in self.deny:
            inputs.decision(record, topology, Decide(session, None, id, False, None, None))
        return replace(self, to=inputs.addressee(record, topology, self.to)) if self.send else self

    async def give(self, run: Run) -> None:
        by = _user_name()
        calls = [run.approve(id, by, args=decode(args)) for id, args in self.approve]
        calls += [run.deny(id, reason, by) for id, reason in self.deny]
        for call in calls + [run.send(message, self.to) for message in self.send]:
            await call


def ask_for_approvals(result: Result, topology: Topology) -> tuple[Answers, type[BaseException] | None]:
    """Ask about each call that waits. Ctrl-C or Ctrl-D leaves the rest waiting, and its type is returned."""
    approve, deny, interruption = [], [], None
    try:
        for wait in result.waits:
            if wait.kind == "approval":
                _discard_type_ahead()
                click.echo(wait_line(wait), err=True)
                if (args := _ask_for_approval(wait, topology)) is not None:
                    approve.append((wait.id, args))
                else:
                    deny.append((wait.id, _ask("Why not") or None))
    except (EOFError, KeyboardInterrupt) as error:
        click.echo(err=True)
        interruption = type(error)
    return Answers(approve=tuple(approve), deny=tuple(deny)), interruption


def edited_arguments(typed: str) -> Json:
    """Raises `Refused` unless the text is a JSON object."""
    try:
        return encode(msgspec.json.decode(typed, type=dict))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Refused(f"the edited arguments must be a JSON object: {error}") from None


def _ask_for_approval(wait: Wait, topology: Topology) -> Json | None:
    """The edited arguments, null for the model's, or None for a denial."""
    while (word := _ask("Approve? [y/n], or edit [e]").lower()) not in ("y", "yes", "n", "no"):
        if word in ("e", "edit") and (typed := _ask("Approve with these arguments, as JSON")):
            try:
                inputs.check_edit(topology, wait, args := edited_arguments(typed))
                return args
            except Refused as error:
                click.echo(inert(str(error)), err=True)
    return NULL if word.startswith("y") else None


def _ask(question: str) -> str:
    return read_line(f"{question}: ").strip().encode(errors="replace").decode()


def read_line(prompt: str) -> str:
    """Not `input`, which swallows an interrupt that comes while it flushes its prompt."""
    click.echo(prompt, nl=False, err=True)
    # A signal that comes just before a read begins does not interrupt it, so no read may wait for long.
    # Only a terminal gives one line to a read: a pipe's next line may be in the buffer, where `select` cannot see it.
    while sys.platform != "win32" and sys.stdin.isatty() and not select.select([sys.stdin], [], [], 0.1)[0]:
        pass
    if not (line := sys.stdin.readline()):
        raise EOFError
    return line.rstrip("\r\n")


def _discard_type_ahead() -> None:
    """What was typed before a call was shown must not approve it."""
    if sys.platform != "win32":
        import termios

        with suppress(termios.error):
            termios.tcflush(sys.stdin, termios.TCIFLUSH)


def _user_name() -> str | None:
    with suppress(OSError, KeyError):
        return getpass.getuser()
    return None
