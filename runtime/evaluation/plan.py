"""What an evaluation was asked to do. It is the run's input, so the log says how to resume it and how to read it."""

import math
from typing import Literal, Self, TypeAlias, get_args

import msgspec
from msgspec import Struct

from ...actors.errors import Refused
from ...actors.log.events import RunStarted
from ..arguments import count, session_id
from ..batches.input_file import InputFile

Key: TypeAlias = Literal["input", "expected"]
KEYS: tuple[Key, ...] = get_args(Key)

_PREFIX = b'{"tellask":"evaluation",'


class Plan(Struct, frozen=True, kw_only=True, tag_field="tellask", tag="evaluation"):
    cases: InputFile | str
    """A file, or the digest of the cases that a program gave."""
    concurrency: int
    scorer: str | None = None
    """An agent's name, a function's `module:name`, or None for equality."""
    repeat: int = 1
    parse_json: tuple[Key, ...] = ()
    failed_score: float | None = None
    min_score: float | None = None
    baseline: str | None = None
    from_python: bool = False
    """Whether a program began it. Only a program can then give it its cases and its scorer again."""

    def __post_init__(self) -> None:
        count(self.concurrency, "the concurrency", 1)
        count(self.repeat, "repeat", 1)
        if not set(self.parse_json) <= set(KEYS):
            raise Refused(f"parse_json takes a list of 'input' and 'expected', not {self.parse_json!r:.80}")
        for what, value in ("the score of a failed case", self.failed_score), ("the least score", self.min_score):
            if value is not None and (type(value) not in (int, float) or not math.isfinite(value)):
                raise Refused(f"{what} must be a finite number, not {value!r:.80}")
        if self.baseline is not None:
            session_id(self.baseline)

    @classmethod
    def of(cls, started: RunStarted) -> Self | None:
        is_plan = bytes(memoryview(started.input_json)[: len(_PREFIX)]) == _PREFIX
        return msgspec.json.decode(started.input_json, type=cls) if is_plan else None

    @property
    def judge(self) -> str | None:
        """The scorer, if it is an agent."""
        return None if self.scorer is None or ":" in self.scorer else self.scorer
