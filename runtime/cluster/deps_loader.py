"""The actor that sits between the session and a run's root agent, and starts the root once `deps` have been made."""

import contextvars

from msgspec.structs import replace

from ...actors.agents.activation import AcquireSlot, Activation, Idle, RunContext, Spawn
from ...actors.kernel.actor import LoopActor, Ref, Stop, Terminated, ask, tell
from ...actors.kernel.dispatcher import Kernel
from ...actors.log.failure import Failure
from ...actors.message import Frozen
from ...actors.session.messages import BranchLost
from .deps_cache import GetDeps


class _Loaded(Frozen, frozen=True):
    pass


class DepsLoader(LoopActor):
    parent: Ref

    def __init__(
        self, cache: Ref, spawn: Spawn | None, kernel: Kernel, parent: Ref, run: RunContext, me: Activation
    ) -> None:
        super().__init__(kernel, parent)
        self._spawn = spawn
        self._run = run
        self._me = me
        self._context = contextvars.copy_context()
        self._root: Ref | None = None
        self._deps = ask(cache, GetDeps((run.config.deps.factory, run.config.deps.args)))
        self.tell_when_done(self._deps, _Loaded())

    def on_receive(self, message: Frozen) -> None:
        match message:
            case _Loaded() if self._deps.error:
                tell(self._run.session, BranchLost(self._me.branch, Failure.of(self._deps.error)))
            case _Loaded():
                config = replace(self._run.config, deps=self._deps.get(), spawn=self._spawn)
                run = replace(self._run, config=config)
                self._root = self._context.run(run.spawn, self.kernel, self.actor_ref, run, self._me)
            case Idle() | AcquireSlot():
                tell(self.parent, replace(message, child=self.actor_ref), self.defer())
            case Stop() if self._root:
                tell(self._root, message)
            case Stop():
                self.terminate()
            case Terminated(outcome=outcome):
                self.outcome = outcome
                self.terminate()
