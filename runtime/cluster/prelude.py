"""The actor that stands in for a run's root, so that the root can start once this process has its `deps`."""

import contextvars

from msgspec.structs import replace

from ...actors.failure import Failure
from ...actors.kernel.actor import Ended, LoopActor, Ref, ask, tell
from ...actors.kernel.core import Kernel
from ...actors.message import Frozen
from ...actors.scene import Activation, Idle, Rouse, Scene, Spawn, Stop
from ...actors.session.messages import Vanished
from .options import PerWorker
from .pantry import Fetch


class _Fetched(Frozen, frozen=True):
    pass


class Prelude(LoopActor):
    parent: Ref

    def __init__(
        self, pantry: Ref, spawn: Spawn | None, kernel: Kernel, parent: Ref, scene: Scene, me: Activation
    ) -> None:
        super().__init__(kernel, parent)
        recipe: PerWorker = scene.launch.deps
        self._spawn = spawn
        self._scene = scene
        self._me = me
        self._context = contextvars.copy_context()
        self._root: Ref | None = None
        self._deps = ask(pantry, Fetch((recipe.factory, recipe.args), recipe.factory, recipe.args))
        self._deps.on_done(lambda: self.tell_self(_Fetched()))

    def on_receive(self, message: Frozen) -> None:
        match message:
            case _Fetched() if self._deps.error:
                tell(self._scene.log, Vanished(self._me.branch, Failure.of(self._deps.error)))
            case _Fetched():
                launch = replace(self._scene.launch, deps=self._deps.get(), spawn=self._spawn)
                scene = replace(self._scene, launch=launch)
                self._root = self._context.run(scene.spawn, self.kernel, self.actor_ref, scene, self._me)
            case Idle() | Rouse():
                tell(self.parent, replace(message, child=self.actor_ref), self.defer())
            case Stop() if self._root:
                tell(self._root, message)
            case Stop():
                self.end()
            case Ended(outcome=outcome):
                self.outcome = outcome
                self.end()
