"""Decides, before a run begins, where its agents will run and where their `deps` come from."""

import importlib
from functools import partial

from msgspec import UNSET
from msgspec.structs import replace

from ...actors.agents.activation import RunConfig
from ...actors.errors import Refused
from ...actors.kernel.actor import Ref
from ...actors.kernel.dispatcher import Kernel
from ..extras import extra
from .deps_cache import DepsCache
from .deps_loader import DepsLoader
from .options import Cluster, PerWorker


def checked_cluster(cluster: Cluster | str | None) -> Cluster | None:
    if cluster is None:
        return None
    cluster = cluster if isinstance(cluster, Cluster) else Cluster(cluster)
    with extra("ray", "a cluster"):
        importlib.import_module(".driver.dispatcher", __package__)
    return cluster


class Placer:
    def __init__(self, kernel: Kernel, parent: Ref, cluster: Cluster | None, threads: int) -> None:
        self._deps_cache: Ref = DepsCache.start(kernel, parent)
        self._dispatcher: Ref | None = None
        if cluster is not None:
            from .driver.dispatcher import Dispatcher
            from .driver.packing import Packer

            self._packer = Packer()
            self._dispatcher = Dispatcher.start(kernel, parent, cluster, threads)

    def arrange(self, config: RunConfig) -> RunConfig:
        """Raises `Refused` if something that a placed agent needs cannot be sent to a worker."""
        topology, deps = config.topology, config.deps
        if self._dispatcher and (placed := [name for name, spec in topology.agents.items() if spec.placement]):
            from .driver.proxy import start_placed

            if not isinstance(deps, PerWorker | None):
                raise Refused(
                    f"the agent {placed[0]!r} runs on the cluster, where `deps` cannot follow it; "
                    "give deps=tellask.PerWorker(factory), so that each worker makes its own"
                )
            config = replace(config, spawn=partial(start_placed, self._dispatcher, self._packer.pack(config, placed)))
            if topology.root in placed:
                return config
        if not isinstance(deps, PerWorker):
            return config
        if deps.local is not UNSET:
            return replace(config, deps=deps.local)
        return replace(config, spawn=partial(DepsLoader.start, self._deps_cache, config.spawn))
