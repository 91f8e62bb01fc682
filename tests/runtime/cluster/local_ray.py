"""A two-node Ray cluster on this machine, for the tests and the benchmark."""

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch


@contextmanager
def local_ray(cpus_per_node: int = 1) -> Iterator[str]:
    """Gives the cluster's address."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError("Ray probes cloud metadata addresses as it starts, so run this under .ci/offline")
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        # Ray starts a dozen interpreters, and gives up on one that is slow because it has no bytecode.
        settings |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{home}/bytecode"}
        with patch.dict(os.environ, HOME=home, RAY_TMPDIR=home, **settings):
            from ray.cluster_utils import Cluster

            cluster = Cluster()
            try:
                for _ in range(2):
                    cluster.add_node(num_cpus=cpus_per_node, include_dashboard=False, object_store_memory=100 * 2**20)
                yield cluster.address
            finally:
                cluster.shutdown()
