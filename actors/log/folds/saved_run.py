"""A run's fold as part of a checkpoint, so that a long stream can be resumed without reading its log.

It is no stored format: a checkpoint whose `SHAPE` differs is ignored, and the log is read in its place.
"""

import zlib
from array import array
from collections import deque
from typing import Any

import msgspec
from msgspec import Struct

from ....topology.specs import traits_of
from ....topology.values import Json
from ...ports.model import Usage
from ...ports.store import Status
from ..events import ApprovalDecided, Logged, MessageSent, RunFinished, RunSlept, RunStarted
from ..failure import Failure
from ..mail import Sent
from .branch import Announcement, Branch, OpenNotes, Outcome
from .run import RunRecord
from .stream import QueuedItem, Stream
from .waits import SentMessages, WaitStart

_DERIVED = ("traits", "children")
_BRANCH_FIELDS = [field for field in msgspec.structs.fields(Branch) if field.name not in _DERIVED]
_SavedBranch: Any = msgspec.defstruct(
    "_SavedBranch",
    [(field.name, dict[int, Logged | int] if field.name == "effects" else field.type) for field in _BRANCH_FIELDS],
    array_like=True,
)


class _Attributes(Struct):
    """Those of a `RunRecord` that are saved as they are."""

    status: Status
    error: Failure | None
    finished: RunFinished | None
    usage: Usage
    reuse: str | None
    reused: int
    slept: RunSlept | None
    interruptions: int
    decisions: dict[str, ApprovalDecided]
    requests: dict[str, int]
    streams: bool
    _ordered: bool
    _seconds: float
    _since: float
    _latest: float


class _BranchesAttributes(Struct):
    announced: dict[str, Announcement]
    told: list[tuple[str, str, Announcement]]
    may_guess: set[str]
    has_unused_outputs: bool


class _SavedRun(Struct):
    started: RunStarted
    attributes: _Attributes
    branches: list[_SavedBranch]
    """Each comes after its parent."""
    of_branches: _BranchesAttributes
    waits: list[tuple[WaitStart, str]]
    sent: list[Sent]
    queues: dict[str, list[MessageSent]]


_PARTS = (_SavedRun, _Attributes, _BranchesAttributes, _SavedBranch, OpenNotes, Outcome, Stream, QueuedItem)
SHAPE = zlib.crc32(repr([part.__struct_fields__ for part in _PARTS]).encode())

_encoder = msgspec.json.Encoder(enc_hook=array.tolist)
_decoder = msgspec.json.Decoder(_SavedRun, dec_hook=lambda _, seqs: array("q", seqs))


def save(run: RunRecord) -> Json:
    saved = _SavedRun(
        run.started,
        _copied(_Attributes, run),
        [_copied(_SavedBranch, branch) for branch in run.branches.values()],
        _copied(_BranchesAttributes, run.branches),
        [(run.waits.started[id], wait.agent) for id, wait in run.waits.items()],
        list(run.sent.values()),
        {agent: list(queue) for agent, queue in run.queues.items()},
    )
    return Json(_encoder.encode(saved))


def restore(data: Json) -> RunRecord:
    saved = _decoder.decode(data)
    run = RunRecord(saved.started)
    vars(run).update(msgspec.structs.asdict(saved.attributes))
    vars(run.branches).update(msgspec.structs.asdict(saved.of_branches))
    for each in saved.branches:
        branch = run.branches[each.path] = Branch(traits=traits_of(each.kind), **msgspec.structs.asdict(each))
        if parent := branch.path.rpartition("/")[0]:
            run.branches[parent].mutable_children()[branch.path] = branch
        else:
            run.branches.root = branch
    for event, agent in saved.waits:
        run.waits.open(event, agent)
    run.sent = SentMessages((sent.id, sent) for sent in saved.sent)
    run.queues = {agent: deque(queue) for agent, queue in saved.queues.items()}
    return run


def _copied(cls: Any, source: object) -> Any:
    return cls(*(getattr(source, name) for name in cls.__struct_fields__))
