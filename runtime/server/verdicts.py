"""What the host's `authorize` and `tenant` may answer. A value that is true only by accident lets nobody in."""

import inspect
from collections.abc import AsyncIterator, Collection, Iterator
from concurrent.futures import Future
from enum import Enum
from functools import partial
from typing import Literal

from ...actors.kernel.actor import logger


def admits(
    guard: Literal["authorize", "authorize_metrics", "tenant"], answer: object, reported: set[tuple[str, type]]
) -> bool:
    """Each kind of mistake is logged once, and then kept in `reported`."""
    if not answer:
        return False
    mistake = _mistake(answer) or (_no_name(answer) if guard == "tenant" else None)
    if mistake and (guard, type(answer)) not in reported:
        reported.add((guard, type(answer)))
        logger.warning("the app's `%s` lets nobody in when it returns %s", guard, mistake)
    if inspect.iscoroutine(answer):
        answer.close()
    return mistake is None


def _mistake(answer: object) -> str | None:
    kind = type(answer).__name__
    if isinstance(answer, str | bytes | int | Enum):
        return None
    if isinstance(answer, BaseException):
        return f"an exception ({kind}); raise it"
    if hasattr(answer, "status_code") and hasattr(answer, "headers"):
        return f"a response ({kind}); raise HTTPException"
    if inspect.isawaitable(answer) or isinstance(answer, Future):
        return f"an unfinished result ({kind}); await it"
    if inspect.isroutine(answer) or isinstance(answer, type | partial):
        return "a function or a class; call it"
    if isinstance(answer, Collection | Iterator | AsyncIterator):
        return f"a container ({kind}); return the answer alone"
    return None


def _no_name(tenant: object) -> str | None:
    if tenant is True:
        return "True, which names no tenant"
    if str(tenant) == object.__repr__(tenant):  # The next object at that address would get this one's sessions.
        return f"an object whose text is only its address in memory ({type(tenant).__name__}); return its id"
    return None
