"""Starts a run's root agent once `deps` have been made."""

from typing import Any

from msgspec.structs import replace

from ...actors.agents.activation import Activation, RunContext, Spawn
from ...actors.agents.root_loader import RootLoader
from ...actors.kernel.actor import Ref, ask
from ...actors.kernel.dispatcher import Kernel
from ...actors.kernel.future import Future, mapped
from .deps_cache import GetDeps


class DepsLoader(RootLoader):
    def __init__(
        self, cache: Ref, spawn: Spawn | None, kernel: Kernel, parent: Ref, run: RunContext, me: Activation
    ) -> None:
        super().__init__(kernel, parent, run, me)
        self._cache = cache
        self._spawn = spawn

    def load(self) -> Future[RunContext]:
        run, spawn = self.run, self._spawn

        def with_deps(deps: Future[Any]) -> RunContext:
            return replace(run, config=replace(run.config, deps=deps.get(), spawn=spawn))

        return mapped(ask(self._cache, GetDeps((run.config.deps.factory, run.config.deps.args))), with_deps)
