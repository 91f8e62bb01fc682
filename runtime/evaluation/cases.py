"""Turns records into the items of an evaluation's map: one for each repeat of each case."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from ...actors.agents.flow.streaming.contexts import Item
from ...topology.errors import UnreadableFile
from ...topology.wording import excerpt, listing
from ..files.inputs import Note
from ..files.json_values import json_value
from .plan import KEYS, Plan


def items_of(records: Iterable[Item], plan: Plan, note: Note, *, needs_expected: bool) -> Iterator[Item]:
    """Each item has its `repeat`, so that a run which reuses this one can tell the repeats of a case apart."""
    is_noted = False
    for record in records:
        total = record.total and record.total * plan.repeat
        try:
            if record.error is not None:
                raise UnreadableFile(record.error)
            case, unused = _case_of(record.value, plan, needs_expected=needs_expected)
        except UnreadableFile as error:
            yield replace(record, total=total, error=str(error))
            continue
        if unused and not is_noted:
            note(f"a case's `input` and `expected` are used, and not {_named(unused)}")
            is_noted = True
        for repeat in range(1, plan.repeat + 1):
            yield Item({**case, "repeat": repeat}, record.cursor if repeat == plan.repeat else None, total)


def _case_of(record: object, plan: Plan, *, needs_expected: bool) -> tuple[dict[str, Any], list[str]]:
    """The case, and the record's other keys."""
    if not isinstance(record, dict):
        raise UnreadableFile("a case must be an object with `input` and `expected`")
    for key in KEYS if needs_expected else KEYS[:1]:
        if key not in record:
            raise UnreadableFile(f"it has no `{key}`" + (f", only {_named(record)}" if record else ""))
    case: dict[str, Any] = {key: record[key] for key in KEYS if key in record}
    for key in plan.parse_json:
        if isinstance(text := case.get(key), str):
            try:
                case[key] = json_value(text)
            except UnreadableFile as error:
                raise UnreadableFile(f"in its `{key}`, {error}") from None
    return case, [key for key in record if key not in KEYS]


def _named(keys: Iterable[str]) -> str:
    return listing(map(excerpt, keys), most=5)
