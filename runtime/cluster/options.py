"""What a user says about a cluster, and about the `deps` of its workers."""

import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from msgspec import UNSET

from ...actors.errors import Refused
from ..arguments import count


@dataclass(frozen=True)
class Cluster:
    """A Ray cluster that is running already.

    Args:
        address: `HOST:PORT` of its head, or `auto` for the one that this machine or process is part of.
        workers: How many processes host agents. The default is one for each of the cluster's CPUs.
        runtime_env: Ray's runtime environment for those processes, such as `env_vars` and `pip`.
        lease: The seconds after which a worker that answers no ping is killed and replaced.
    """

    address: str = "auto"
    _: KW_ONLY
    workers: int | None = None
    runtime_env: Mapping[str, Any] | None = field(default=None, repr=False)
    lease: float = 60.0

    def __post_init__(self) -> None:
        # Ray takes other forms too, some of which start a cluster.
        if not isinstance(self.address, str) or not re.fullmatch(r"auto|([\w.-]+|\[[\w:]+\]):\d{1,5}", self.address):
            raise Refused(f"a cluster's address is HOST:PORT of its head, or 'auto', not {self.address!r:.80}")
        if self.workers is not None:
            count(self.workers, "workers", 1)
        if isinstance(self.lease, bool) or not isinstance(self.lease, int | float) or not self.lease >= 1:
            raise Refused(f"lease must be a number of seconds, at least 1, not {self.lease!r:.80}")
        if not isinstance(self.runtime_env, Mapping | None):
            raise Refused(f"runtime_env must be a mapping, not a {type(self.runtime_env).__name__}")


class PerWorker:
    """A recipe for `deps`. Each process that hosts agents calls `factory(*args)` once, plain or async.

    `local` is what agents in this process get, if it has been made already.
    """

    def __init__(self, factory: Callable[..., object], /, *args: object, local: object = UNSET) -> None:
        if not callable(factory):
            raise Refused(f"PerWorker needs a function that makes the deps, not a {type(factory).__name__}")
        self.factory = factory
        self.args = args
        self.local = local
