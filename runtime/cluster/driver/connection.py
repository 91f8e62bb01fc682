"""The calls to Ray. Each one that blocks runs on a thread of its own, and answers through a future."""

import logging
import socket
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent import futures
from contextlib import suppress
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ....actors.errors import Refused
from ....actors.kernel.future import Future
from ..options import Cluster
from ..worker.ray_actor import Worker

P = ParamSpec("P")
T = TypeVar("T")

KNOCK_SECONDS = 5.0
_PINGS = "pings"


class _Process:
    """Ray has one connection for a whole process, which all its systems share. No actor takes this lock."""

    lock = threading.Lock()
    users = 0
    ours = False
    uploaded: Mapping[str, Any] = {}


def _off_loop(function: Callable[P, T]) -> Callable[P, Future[T]]:
    def run(call: Callable[[], T], future: Future[T]) -> None:
        try:
            future.resolve(call())
        except Exception as error:
            future.fail(error)

    @wraps(function)
    def start(*args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        call = partial(function, *args, **kwargs)
        threading.Thread(target=run, args=(call, future), name="tellask-ray", daemon=True).start()
        return future

    return start


@_off_loop
def connect(cluster: Cluster) -> int:
    """Gives the number of workers to run. Each success must be followed by one `disconnect`."""
    uploads = _uploads(cluster)
    with _Process.lock:
        if not ray.is_initialized():
            if cluster.address != "auto":  # Ray would go on trying for minutes.
                socket.create_connection(_split(cluster.address), KNOCK_SECONDS).close()
            try:
                ray.init(address=cluster.address, logging_level=logging.ERROR, runtime_env=dict(uploads) or None)
            except Exception:
                ray.shutdown()  # A failed upload leaves it half connected.
                raise
            _Process.ours, _Process.uploaded = True, uploads
        elif cluster.address != "auto" and not _same(cluster.address, used := ray.get_runtime_context().gcs_address):
            raise ConnectionError(f"this process is connected to the one at {used}, and Ray allows only one")
        elif uploads and uploads != _Process.uploaded:
            raise Refused(
                "Ray uploads a local working_dir or py_modules only as it connects, and this process is connected "
                "already; give them to the ray.init or the Cluster that connects first, or give remote URIs"
            )
        workers = cluster.workers or len(_places())
        _Process.users += 1
        return workers


@_off_loop
def disconnect() -> None:
    with _Process.lock:
        _Process.users -= 1
        if _Process.ours and not _Process.users:
            _Process.ours, _Process.uploaded = False, {}
            ray.shutdown()


@_off_loop
def hire(cluster: Cluster, index: int) -> Any:
    """A worker's handle. It reserves no CPU, or a second system on the cluster would wait for ever."""
    places = _places()
    strategy = NodeAffinitySchedulingStrategy(places[index % len(places)], soft=True)
    inherited = _uploads(cluster)
    own = {key: value for key, value in (cluster.runtime_env or {}).items() if key not in inherited}
    options = {"num_cpus": 0, "scheduling_strategy": strategy, "runtime_env": own}
    remote: Any = ray.remote
    # Ray ignores a soft affinity for an actor that asks for nothing at all, and picks a node at random.
    return remote(concurrency_groups={_PINGS: 1})(Worker).options(memory=1, **options).remote()


@_off_loop
def kill(worker: Any) -> None:
    with _Process.lock, suppress(Exception):
        _require_ray()
        ray.kill(worker)


def call(method: Any, *args: object) -> Awaitable[Any]:
    """Call a worker's method. This does not block."""
    _require_ray()
    answer: Awaitable[Any] = method.remote(*args)
    return answer


def ping(worker: Any) -> futures.Future[None]:
    _require_ray()
    answer: futures.Future[None] = worker.ping.options(concurrency_group=_PINGS).remote().future()
    return answer


def _uploads(cluster: Cluster) -> dict[str, Any]:
    """The part of the runtime environment that names local files. Ray takes those for a whole job only."""
    env = cluster.runtime_env or {}
    places = [env.get("working_dir"), *(env.get("py_modules") or ())]
    if all(place is None or "://" in str(place) for place in places):
        return {}
    return {key: env[key] for key in ("working_dir", "py_modules", "excludes") if key in env}


def _require_ray() -> None:
    """Ray answers any call in a process that is not connected by starting a cluster."""
    if not ray.is_initialized():
        raise ConnectionError("Ray has been shut down in this process")


def _places() -> list[str]:
    """A node's id for each CPU, with the nodes taking turns."""
    _require_ray()
    nodes = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    cpus = sorted((n, node["NodeID"]) for node in nodes for n in range(int(node["Resources"].get("CPU", 0))))
    return [id for _, id in cpus] or [node["NodeID"] for node in nodes]


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _same(given: str, used: str) -> bool:
    (host, port), (used_host, used_port) = _split(given), _split(used)
    # Ray replaces a loopback address with the machine's own.
    hosts = {entry[4][0] for entry in socket.getaddrinfo(host, port)}
    return port == used_port and not hosts.isdisjoint({used_host, "127.0.0.1", "::1"})
