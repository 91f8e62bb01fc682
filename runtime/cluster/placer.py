"""Decides, before a run begins, where its agents will run and where their `deps` come from."""

from functools import partial

from msgspec import UNSET
from msgspec.structs import replace

from ...actors.errors import Refused
from ...actors.kernel.actor import Ref, ask
from ...actors.kernel.core import Kernel
from ...actors.scene import Launch
from ...actors.session.messages import Dismiss
from ..extras import extra
from .options import Cluster, PerWorker
from .pantry import Pantry
from .prelude import Prelude


class Placer:
    def __init__(self, kernel: Kernel, cluster: Cluster | str | None, threads: int) -> None:
        self._pantry: Ref = Pantry.start(kernel)
        self._dispatcher: Ref | None = None
        if cluster is not None:
            cluster = cluster if isinstance(cluster, Cluster) else Cluster(cluster)
            with extra("ray", "a cluster"):
                from .dispatcher import Dispatcher
                from .packing import Packer
            self._packer = Packer()
            self._dispatcher = Dispatcher.start(kernel, cluster, threads)

    def arrange(self, launch: Launch) -> Launch:
        """Raises `Refused` if something that a placed agent needs cannot travel."""
        topology, deps = launch.topology, launch.deps
        if self._dispatcher and (placed := [name for name, spec in topology.agents.items() if spec.placement]):
            from .envoy import start_placed

            if not isinstance(deps, PerWorker | None):
                raise Refused(
                    f"the agent {placed[0]!r} runs on the cluster, where `deps` cannot follow it; "
                    "give deps=tellask.PerWorker(factory), so that each worker makes its own"
                )
            launch = replace(launch, spawn=partial(start_placed, self._dispatcher, self._packer.pack(launch, placed)))
            if topology.root in placed:
                return launch
        if not isinstance(deps, PerWorker):
            return launch
        if deps.local is not UNSET:
            return replace(launch, deps=deps.local)
        return replace(launch, spawn=partial(Prelude.start, self._pantry, launch.spawn))

    async def close(self) -> None:
        await ask(self._pantry, Dismiss())
        if self._dispatcher:
            await ask(self._dispatcher, Dismiss())
