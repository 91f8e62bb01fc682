"""What every `ctx` says about its run: that of a function, a tool, a source or a sink."""

from typing import Any, Generic, cast

from ...topology.values import decode
from ..message import Deps
from .activation import RunContext


class BaseContext(Generic[Deps]):
    __slots__ = ("_path", "_run")
    _path: str
    _run: RunContext

    @property
    def session(self) -> str:
        return self._run.session_id

    @property
    def run(self) -> str:
        return self._run.id

    @property
    def branch(self) -> str:
        """For a source or a sink, that of its map."""
        return self._path

    @property
    def task(self) -> Any:
        """The run's input. Each read gives a copy."""
        return decode(self._run.task.json)

    @property
    def deps(self) -> Deps:
        """The object that the caller gave to `start` or `resume`. It is never stored."""
        return cast(Deps, self._run.config.deps)
