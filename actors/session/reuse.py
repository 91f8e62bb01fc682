"""Checks the session whose answers a run is asked to reuse, before that run logs anything."""

from collections.abc import Callable, Iterable, Iterator

from ..errors import Refused, SystemClosed, UnknownSession
from ..kernel.actor import Ref
from ..log.events import ModelAnswer, ModelFailed, decode_event
from .reading import FIRST_PAGE, pages

WHY_NO_KEY = (
    "release 0.1.0 did not log what identifies a request, and nor is that logged for a model object with no "
    "`reuse_key` or for a reply that a hook gave or changed"
)


def answers_in(lines: Iterable[bytes]) -> Iterator[ModelAnswer]:
    """Most lines are of other kinds, and are not decoded."""
    for line in lines:
        if (b'"model_replied"' in line or b'"model_failed"' in line or b'"summarized"' in line) and isinstance(
            event := decode_event(line), ModelAnswer
        ):
            yield event


async def require_reusable(store: Ref, source: str, is_closing: Callable[[], bool]) -> None:
    """Raise if there is no such session, or if it has answers and none of them can be matched to a request."""
    exists = has_answers = False
    async for page in pages(store, source, 0, size=FIRST_PAGE):
        if is_closing():
            raise SystemClosed
        exists |= bool(page)
        for answer in answers_in(page):
            if answer.request:
                return
            has_answers |= not isinstance(answer, ModelFailed)
    if not exists:
        raise UnknownSession(f"there is no session {source!r} to reuse")
    if has_answers:
        raise Refused(
            f"the session {source!r} has no answer that can be reused: {WHY_NO_KEY}. Run once without reuse, and "
            "reuse that session"
        )
