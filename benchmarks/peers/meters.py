"""What a sample holds, and how memory, servers' CPU time and commits are read from outside a system."""

import os
import resource
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

_PROC = Path("/proc")


@dataclass
class Sample:
    """Sums over the rounds of one window."""

    rounds: int = 0
    count: int = 0
    """Events, turns, asks or runs."""
    seconds: float = 0
    cpu_seconds: float = 0
    """Of all the threads of the measuring process, which is the load generator if there are servers."""
    servers_cpu_seconds: dict[str, float] = field(default_factory=dict)
    """By process."""
    commits: int = 0
    base_mb: float = 0
    """After the imports and the warm-up."""
    peak_mb: float = 0
    """In the first round."""


class CommitCounter:
    """Reads `iChange` in the header of a SQLite database's WAL index, which each transaction that writes raises by one.

    So it costs the system nothing, and also counts other processes' commits. It is 0 where there is no such database.
    """

    def __init__(self, database: Path) -> None:
        self._index = f"{database}-shm"
        self._descriptor: int | None = None

    def read(self) -> int:
        if self._descriptor is None:
            if not os.path.exists(self._index):
                return 0
            self._descriptor = os.open(self._index, os.O_RDONLY)
        return int.from_bytes(os.pread(self._descriptor, 4, 8), sys.byteorder)

    def close(self) -> None:
        """Only once the database is closed, since closing any descriptor of a file drops the process's locks on it."""
        if self._descriptor is not None:
            os.close(self._descriptor)


def memory_mb(*, peak: bool) -> float:
    """Resident memory. macOS gives only the peak."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    status = dict(line.split(":", 1) for line in (_PROC / "self" / "status").read_text().splitlines())
    return int(status["VmHWM" if peak else "VmRSS"].split()[0]) / 2**10


def servers_cpu(parent: str = "self") -> dict[str, float]:
    """The CPU seconds so far of each process under this one. It is empty where there is no /proc."""
    used = {}
    for children in (_PROC / parent / "task").glob("*/children"):
        # A thread or a process may end meanwhile.
        with suppress(FileNotFoundError, ProcessLookupError):
            for pid in children.read_text().split():
                user, system = (_PROC / pid / "stat").read_text().rpartition(")")[2].split()[11:13]
                used |= {pid: (int(user) + int(system)) / os.sysconf("SC_CLK_TCK"), **servers_cpu(pid)}
    return used
