"""The calls to Ray. Each one that blocks runs on a thread of its own, and answers through a future."""

import logging
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ....actors.errors import Refused
from ....actors.kernel.future import Future
from ..options import Cluster
from ..worker.ray_actor import Worker

P = ParamSpec("P")
T = TypeVar("T")

PROBE_SECONDS = 5.0
PING_GROUP = "pings"
"""Ray runs each concurrency group of an actor on a thread of its own."""


class _SharedConnection:
    """Ray has one connection for a whole process, which all its systems share. No actor takes this lock."""

    lock = threading.Lock()
    users = 0
    connected_by_us = False
    uploaded: Mapping[str, Any] = {}


def _on_own_thread(function: Callable[P, T]) -> Callable[P, Future[T]]:
    @wraps(function)
    def start(*args: P.args, **kwargs: P.kwargs) -> Future[T]:
        def run() -> None:
            try:
                future.resolve(function(*args, **kwargs))
            except Exception as error:
                future.fail(error)

        future: Future[T] = Future()
        threading.Thread(target=run, name="tellask-ray", daemon=True).start()
        return future

    return start


@_on_own_thread
def connect(cluster: Cluster) -> int:
    """Gives the number of workers to run. Each success must be followed by one `disconnect`."""
    uploads = _uploads(cluster)
    with _SharedConnection.lock:
        if not ray.is_initialized():
            if cluster.address != "auto":  # Fail fast. Ray would retry for minutes.
                socket.create_connection(_split(cluster.address), PROBE_SECONDS).close()
            try:
                ray.init(address=cluster.address, logging_level=logging.ERROR, runtime_env=dict(uploads) or None)
            except Exception:
                ray.shutdown()  # A failed upload leaves it half connected.
                raise
            _SharedConnection.connected_by_us, _SharedConnection.uploaded = True, uploads
        elif cluster.address != "auto" and not _is_same_address(
            cluster.address, used := ray.get_runtime_context().gcs_address
        ):
            raise ConnectionError(f"this process is connected to the one at {used}, and Ray allows only one")
        elif uploads and uploads != _SharedConnection.uploaded:
            raise Refused(
                "Ray uploads a local working_dir or py_modules only as it connects, and this process is connected "
                "already; give them to the ray.init or the Cluster that connects first, or give remote URIs"
            )
        workers = cluster.workers or len(_node_per_cpu())
        _SharedConnection.users += 1
        return workers


@_on_own_thread
def disconnect() -> None:
    with _SharedConnection.lock:
        _SharedConnection.users -= 1
        if _SharedConnection.connected_by_us and not _SharedConnection.users:
            _SharedConnection.connected_by_us, _SharedConnection.uploaded = False, {}
            ray.shutdown()


@_on_own_thread
def start_worker(cluster: Cluster, index: int) -> Any:
    """Gives the worker's handle. It reserves no CPU, or a second system on the cluster would wait for ever."""
    nodes = _node_per_cpu()
    strategy = NodeAffinitySchedulingStrategy(nodes[index % len(nodes)], soft=True)
    inherited = _uploads(cluster)
    own = {key: value for key, value in (cluster.runtime_env or {}).items() if key not in inherited}
    worker: Any = ray.remote(concurrency_groups={PING_GROUP: 1})(Worker)  # type: ignore[call-overload]
    # Ray ignores a soft affinity for an actor that asks for nothing at all, and picks a node at random.
    return worker.options(memory=1, num_cpus=0, scheduling_strategy=strategy, runtime_env=own).remote()


@_on_own_thread
def kill(worker: Any) -> None:
    with _SharedConnection.lock, suppress(Exception):
        _require_ray()
        ray.kill(worker)


def call(method: Any, *args: object) -> Any:
    """Call a worker's method without blocking. Gives Ray's `ObjectRef`, which can be awaited."""
    _require_ray()
    return method.remote(*args)


def _uploads(cluster: Cluster) -> dict[str, Any]:
    """The part of the runtime environment that names local files. Ray takes those for a whole job only."""
    env = cluster.runtime_env or {}
    paths = [env.get("working_dir"), *(env.get("py_modules") or ())]
    if all(path is None or "://" in str(path) for path in paths):
        return {}
    return {key: env[key] for key in ("working_dir", "py_modules", "excludes") if key in env}


def _require_ray() -> None:
    """In a process that is not connected, any call to Ray would start a new cluster."""
    if not ray.is_initialized():
        raise ConnectionError("Ray has been shut down in this process")


def _node_per_cpu() -> list[str]:
    """A node's id for each CPU, in round-robin order of the nodes."""
    _require_ray()
    nodes = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    cpus = sorted((n, node["NodeID"]) for node in nodes for n in range(int(node["Resources"].get("CPU", 0))))
    return [id for _, id in cpus] or [node["NodeID"] for node in nodes]


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _is_same_address(given: str, used: str) -> bool:
    (host, port), (used_host, used_port) = _split(given), _split(used)
    # Ray replaces a loopback address with the machine's own.
    hosts = {entry[4][0] for entry in socket.getaddrinfo(host, port)}
    return port == used_port and not hosts.isdisjoint({used_host, "127.0.0.1", "::1"})
