"""Puts a streaming map above a topology's root."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from ...actors.log.batch import BATCH_DESCRIPTION
from ...actors.log.events import RunStarted
from ...topology.specs import Map
from ...topology.topology import Topology
from ..evaluation.plan import Plan
from ..evaluation.scorers import Scorer
from ..evaluation.wrapping import TASK, for_one_case
from .input_file import InputFile
from .nesting import nested, unused_name

DEFAULT_CONCURRENCY = 64


class BatchInput(Struct, frozen=True, tag_field="tellask", tag="batch"):
    """The input of a run that `--each` has started."""

    file: InputFile
    concurrency: int

    @classmethod
    def of(cls, started: RunStarted) -> "BatchInput | None":
        is_batch = bytes(memoryview(started.input_json)[:19]) == b'{"tellask":"batch",'
        return msgspec.json.decode(started.input_json, type=cls) if is_batch else None


def for_each(
    topology: Topology,
    source: Callable[..., Any],
    sink: Callable[..., Any] | None,
    concurrency: int,
    task: str | None = None,
) -> Topology:
    """Each item is as a run of its own, and one that fails stops no other."""
    name = unused_name(topology, "batch")
    batch = Map(
        description=BATCH_DESCRIPTION,
        agent=topology.root,
        source=source,
        sink=sink,
        collect=sink is not None,
        isolate=True,
        task=task,
        join="settled",
        max_concurrency=concurrency,
    )
    return nested(topology, name, {name: batch}, 1)


def for_each_case(topology: Topology, plan: Plan, scorer: Scorer | None, source: Callable[..., Any]) -> Topology:
    """An evaluation. Its results are read from the log, so it has no sink."""
    return for_each(for_one_case(topology, plan, scorer), source, None, plan.concurrency, TASK)


def as_recorded(topology: Topology, started: RunStarted) -> Topology:
    """The topology with which to replay or simulate this run, neither of which calls a source or a sink."""
    if plan := Plan.of(started):
        return for_each_case(topology, plan, None, _not_called)
    batch = BatchInput.of(started)
    return for_each(topology, _not_called, _not_called, batch.concurrency) if batch else topology


def _not_called(ctx: object, value: object) -> None:
    raise AssertionError("a recorded batch reads no file and writes none")
