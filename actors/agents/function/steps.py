"""`ctx.step`: runs a function and logs how it ended. Live and on replay, the result is decoded from that event."""

import contextvars
import inspect
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from ....topology.errors import NotJSON
from ....topology.functions.shapes import returns
from ....topology.functions.signatures import is_async
from ....topology.values import decode, encode
from ...errors import StepError
from ...kernel.pool import Pool
from ...log.events import StepFinished, StepStarted
from ...log.failure import Failure
from ...log.raised import Raised
from ..branch import is_teardown


class StepCode(NamedTuple):
    """The user's function, the same with its arguments bound, and the context variables that it runs with."""

    function: Callable[..., Any]
    call: "partial[Any]"
    context: contextvars.Context


def name_of(fn: object) -> str:
    while isinstance(fn, partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))


def digest_of(call: "partial[Any]") -> int:
    """A checksum of those of a step's arguments that are JSON."""
    digest = 0
    for value in (*call.args, *call.keywords.values()):
        with suppress(NotJSON):
            digest = zlib.crc32(bytes(encode(value)), digest)
    return digest


async def perform(pool: Pool, event: StepStarted, code: StepCode) -> StepFinished:
    finished = partial(
        StepFinished, run=event.run, branch=event.branch, ordinal=event.ordinal, name=event.name, digest=event.digest
    )
    try:
        value = code.call() if is_async(code.function) else await pool.run(code.call)
        if inspect.isawaitable(value):
            value = await value
        shape = returns(code.function)
        return finished(output_json=(shape.encode if shape else encode)(value, f"what the step {event.name} returned"))
    except BaseException as error:
        if is_teardown(error):
            raise
        return finished(error=Failure.of(error, event.branch), raised=Raised.of(error))


def result_of(code: StepCode, event: StepFinished) -> Any:
    if event.error:
        raise event.raised.rebuild(event.error) if event.raised else StepError(event.error.cause)
    shape = returns(code.function)  # Decoding may run the user's validators, which may read context variables.
    return decode(event.output_json) if shape is None else code.context.copy().run(shape.decode, event.output_json)
