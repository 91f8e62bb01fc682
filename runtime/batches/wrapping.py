"""Puts a streaming map above a topology's root."""

from collections.abc import Callable
from itertools import count
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...actors.log.events import RunStarted
from ...topology.specs import Map
from ...topology.topology import Topology
from .input_file import InputFile

DEFAULT_CONCURRENCY = 64
_MAX_DEPTH = 200


class BatchInput(Struct, frozen=True, tag_field="tellask", tag="batch"):
    """The input of a run that `--each` has started."""

    file: InputFile
    concurrency: int

    @classmethod
    def of(cls, started: RunStarted) -> "BatchInput | None":
        is_batch = bytes(memoryview(started.input_json)[:19]) == b'{"tellask":"batch",'
        return msgspec.json.decode(started.input_json, type=cls) if is_batch else None


def for_each(topology: Topology, source: Callable[..., Any], sink: Callable[..., Any], concurrency: int) -> Topology:
    """Each item is as a run of its own, and one that fails stops no other."""
    name = unused_name(topology, "batch")
    batch = Map(
        agent=topology.root, source=source, sink=sink, isolate=True, join="settled", max_concurrency=concurrency
    )
    limits = replace(topology.limits, max_depth=min(topology.limits.max_depth + 1, _MAX_DEPTH))
    return topology.replace(root=name, agents={**topology.agents, name: batch}, limits=limits)


def as_recorded(topology: Topology, started: RunStarted) -> Topology:
    """The topology with which to replay or simulate this run, neither of which calls a source or a sink."""
    batch = BatchInput.of(started)
    return for_each(topology, _not_called, _not_called, batch.concurrency) if batch else topology


def unused_name(topology: Topology, stem: str) -> str:
    return next(name for n in count(1) if (name := stem if n == 1 else f"{stem}_{n}") not in topology.agents)


def _not_called(ctx: object, value: object) -> None:
    raise AssertionError("a recorded batch reads no file and writes none")
