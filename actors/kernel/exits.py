"""Keeps `sys.exit()` and the like in users' code from ending the loop that all actors share.

asyncio lets `SystemExit` and `KeyboardInterrupt` out of the loop as soon as any task ends with one, before whoever
awaits that task can catch it. So they have to become ordinary exceptions inside the task. For the tasks that users'
code starts, as `gather` does, only a task factory can arrange that.
"""

import asyncio
import threading
from collections.abc import Coroutine, Generator
from typing import Any

TASK_NAME = "tellask"


def is_from_outside(error: BaseException) -> bool:
    """Whether this may be Ctrl-C, which only the main thread gets, or the closing of an abandoned coroutine."""
    if isinstance(error, GeneratorExit):  # Closing raises it afresh in each frame, so it has passed through no other.
        return error.__traceback__ is None or error.__traceback__.tb_next is None
    return isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread()


def as_exception(error: BaseException) -> RuntimeError:
    wrapped = RuntimeError(f"the function raised {error!r}")
    wrapped.__cause__ = error
    return wrapped


def _is_exit(error: BaseException) -> bool:
    return not (isinstance(error, Exception | asyncio.CancelledError) or is_from_outside(error))


class catching_exits:  # noqa: N801 - It is named as `contextlib.suppress` is.
    """Around users' code whose failures are caught as `Exception`."""

    __slots__ = ()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and _is_exit(error) and not isinstance(error, GeneratorExit):
            raise as_exception(error) from error


class UsersCoroutine(Coroutine[Any, Any, Any]):
    """Stands in for the coroutine of a task that an agent or a tool has started. It adds no frame."""

    __slots__ = ("inner",)

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def __await__(self) -> Generator[Any, None, Any]:
        return self.inner.__await__()  # type: ignore[no-any-return]

    def send(self, value: Any) -> Any:
        return self._step(self.inner.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self.inner.throw, *error)

    def close(self) -> None:
        self.inner.close()

    @staticmethod
    def _step(resume: Any, *arguments: Any) -> Any:
        try:
            return resume(*arguments)
        except BaseException as error:
            if _is_exit(error):
                raise as_exception(error) from error
            raise


def _new_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> "asyncio.Task[Any]":
    parent = asyncio.current_task(loop)
    is_ours = parent is not None and (parent.get_name() == TASK_NAME or type(parent.get_coro()) is UsersCoroutine)
    return asyncio.Task(UsersCoroutine(work) if is_ours and asyncio.iscoroutine(work) else work, loop=loop, **options)


def guard_tasks(loop: asyncio.AbstractEventLoop) -> None:
    """A host's own factory is left alone, since libraries such as anyio choose how to start a task by looking at it."""
    if loop.get_task_factory() is None:
        loop.set_task_factory(_new_task)


def unguard_tasks(loop: asyncio.AbstractEventLoop) -> None:
    if loop.get_task_factory() is _new_task:
        loop.set_task_factory(None)
