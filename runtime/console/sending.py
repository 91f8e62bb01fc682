"""`tellask tell` and `tellask ask`: send one message, deliver what is due, and say what came of the message."""

import asyncio
import os
import shlex
import uuid
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from types import FrameType
from typing import Any, Literal

import click
from msgspec import Struct
from msgspec.structs import asdict, replace

from ...actors.errors import CallError, SystemClosed, UnknownSession
from ...actors.kernel.future import Future
from ...actors.log import mail
from ...actors.log.failure import Failure
from ...actors.log.result import Result
from ...topology.load.files import load
from ...topology.values import NULL, Json, encode
from ..entity import EntityRef
from ..run import FINAL
from ..system import System
from .options import RunOptions
from .report import (
    COMPLETED,
    FAILED,
    RESUMABLE,
    error_lines,
    print_output,
    resume_line,
    stdout_for_the_result,
    wait_lines,
)
from .signals import GRACE_SECONDS, STOP_SECONDS, STOPPING, in_a_thread, interruptibly, on_signals
from .text import inert, json_line, wait_json

POLL_SECONDS = 0.2
"""How often an ask checks whether an unfinished run blocks its entity."""


class Outgoing(Struct, frozen=True, kw_only=True):
    entity: str
    key: str
    tenant: str | None
    request_id: str | None
    data: object
    no_deliver: bool


class _Outcome(Struct, kw_only=True):
    """What is known of the message so far. It stays `pending` until its run has finished."""

    status: Literal["unsent", "pending", "completed", "failed"] = "unsent"
    output: Json = NULL
    error: Failure | None = None
    held_by: Result | None = None
    """The entity's unfinished run, which is this message's or one before it."""


def tell_entity(options: RunOptions, message: Outgoing, timing: Mapping[str, Any]) -> int:
    async def tell(system: System, ref: EntityRef, request_id: str, outcome: _Outcome) -> None:
        await ref.tell(message.data, request_id=request_id, **timing)
        outcome.status = "pending"
        await system.idle()
        result = await _run_for(system, ref, mail.derived_id("tell", request_id))
        if result and result.status in FINAL:
            outcome.status = "completed" if result.status == "completed" else "failed"
            outcome.output, outcome.error = result.output_json, result.error
        else:
            outcome.held_by = await _unfinished_run(system, ref)

    return _send(options, message, "tell", tell)


def ask_entity(options: RunOptions, message: Outgoing, timeout: float | None) -> int:
    async def ask(system: System, ref: EntityRef, request_id: str, outcome: _Outcome) -> None:
        answer = ref.ask(message.data, request_id=request_id, timeout=timeout)
        outcome.status = "pending"
        outcome.held_by = await _wait_for_answer(system, ref, answer)
        try:
            if outcome.held_by is None:
                outcome.output, outcome.status = encode(await answer), "completed"
        except CallError as error:
            outcome.error, outcome.status = error.failure, "failed"
        except TimeoutError as error:
            outcome.error = Failure("TimeoutError", str(error))
            return
        await system.idle()

    return _send(options, message, "ask", ask)


async def _wait_for_answer(system: System, ref: EntityRef, answer: Future[Any]) -> Result | None:
    """Ends early, with that run, if one needs a person before the entity can go on. It says what a sleep waits for."""
    answered, loop, seen = asyncio.Event(), asyncio.get_running_loop(), 0
    answer.on_done(partial(loop.call_soon_threadsafe, answered.set))
    while not answer.done:
        with suppress(TimeoutError):
            await asyncio.wait_for(answered.wait(), POLL_SECONDS)
        info = None if answer.done or system.closed else await system.info(ref.session)
        if info and info.events != seen and (info.asleep or info.status in ("waiting", "paused")):
            seen, run = info.events, await _unfinished_run(system, ref)
            if run and run.status in ("waiting", "paused") and not answer.done:
                return run
            for line in wait_lines(run) if run else ():
                click.echo(inert(line), err=True)
    return None


async def _run_for(system: System, ref: EntityRef, id: str) -> Result | None:
    """A message's last run. The mailbox is tried first, since looking for a run that is missing reads the log."""
    last = None
    with suppress(UnknownSession):
        if all(each.id != id for each in await ref.pending()):
            for failures in count():  # It has a run for each time that it was sent again.
                last = await system.status(ref.session, mail.run_id(id, failures))
                if last.status not in ("failed", "cancelled"):
                    break
    return last


async def _unfinished_run(system: System, ref: EntityRef) -> Result | None:
    with suppress(UnknownSession):
        if (last := await system.status(ref.session)).run and last.status not in FINAL:
            return last
    return None


def _send(
    options: RunOptions,
    message: Outgoing,
    verb: str,
    send: Callable[[System, EntityRef, str, _Outcome], Awaitable[None]],
) -> int:
    """Each message has a request id, from which its run's id follows, and with which an ask can be repeated."""
    request_id, outcome = uuid.uuid4().hex if message.request_id is None else message.request_id, _Outcome()
    with stdout_for_the_result() as out, ExitStack() as handlers:
        topology = load(options.file)

        async def main() -> str:
            deps = await options.make_deps()
            async with options.system(topology, create=True) as system:
                ref = system.entity(topology, message.entity, message.key, tenant=message.tenant, deliver=False)
                if not message.no_deliver:
                    system._hosting.deliver(topology, deps)
                handlers.enter_context(on_signals(_stopper(system)))
                with suppress(SystemClosed):
                    await interruptibly(send(system, ref, request_id, outcome))
                if system.closed:
                    await interruptibly(system.close(GRACE_SECONDS))
            return ref.session

        session, id = asyncio.run(main()), mail.derived_id(verb, request_id)
        if options.as_json:
            known = {"session": session, "id": id, "request_id": request_id, "status": outcome.status}
            waiting = [wait_json(wait) for wait in outcome.held_by.waits] if outcome.held_by else []
            error = outcome.error and asdict(outcome.error)
            click.echo(json_line(known | {"output": outcome.output, "error": error, "waiting": waiting}), out)
        elif verb == "ask":
            print_output(outcome.output, out)
        for line in _summary(options, replace(message, request_id=request_id), verb, id, outcome):
            click.echo(inert(line), err=True)
    if outcome.status == "failed":
        return FAILED
    is_held = (
        outcome.held_by is not None and outcome.held_by.status in ("waiting", "paused") and outcome.held_by.run == id
    )
    is_done = outcome.status == "completed" or (verb == "tell" and outcome.status == "pending" and not is_held)
    return COMPLETED if is_done else RESUMABLE


def _summary(options: RunOptions, message: Outgoing, verb: str, id: str, outcome: _Outcome) -> Iterator[str]:
    to, run = f"{message.entity}/{message.key}", outcome.held_by
    yield from error_lines(outcome.error)
    if outcome.status in ("completed", "failed"):
        if verb == "tell":
            yield (
                f"{to} has handled the message"
                if outcome.status == "completed"
                else f"{to} keeps the failed message {id}"
            )
        return
    if outcome.status == "unsent":
        yield f"the message may not have reached {to}"
    elif run:
        yield from error_lines(run.error)
        yield from wait_lines(run)
        yield f"{to} has the message, and its run for {'it' if run.run == id else 'an earlier one'} is {run.status}"
    else:
        yield f"{to} has the message, and has not handled it yet"
    if options.is_in_memory:
        yield "The store was in memory, so the message is lost."
        return
    if verb == "ask" or outcome.status == "unsent":
        yield f"To learn what came of it, repeat this command with --request-id {shlex.quote(str(message.request_id))}"
    if run and run.status in ("waiting", "paused"):
        yield resume_line(options, run)


def _stopper(system: System) -> Callable[[int, FrameType | None], None]:
    """A signal handler may interrupt a write or a call to the system, so it starts threads to make its own."""
    signals: list[int] = []

    def stop() -> None:
        system.close(GRACE_SECONDS)
        click.echo(STOPPING, err=True)

    def on_signal(number: int, frame: FrameType | None) -> None:
        signals.append(number)
        if len(signals) == 1:
            in_a_thread(stop)
        else:
            in_a_thread(system.close)
            in_a_thread(partial(os._exit, RESUMABLE), after=STOP_SECONDS)

    return on_signal
