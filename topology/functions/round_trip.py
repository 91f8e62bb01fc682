"""Finds where a value that was written and decoded again differs from the original."""

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple, Union

from msgspec import UNSET

from ..errors import NotJSON
from ..plain import SCALARS, SETS_AND_BYTES
from ..records import attributes, is_model, is_record, pydantic_fields
from ..values import encode, same
from .bound_values import checksum
from .hints import arguments, class_of, field_hints, has_fields, is_typed_dict, options

_SEQUENCES = (list, tuple, deque)


class Difference(NamedTuple):
    """It holds no value, since the one that was lost is often a secret."""

    path: str
    reason: str

    def __str__(self) -> str:
        return f"{f'`{self.path}`' if self.path else 'it'} {self.reason}"


def difference(sent: Any, back: Any, hint: Any, in_record: bool = False) -> Difference | None:
    """The first part of `sent` that is not equal in `back`.

    That is asked of each part that has a type which the annotation names. Any other part is being converted: a tuple
    to a list under `Any`, or a dict to the dataclass that is asked for. In a record, its JSON must still be the same.
    """
    if type(sent) is type(back) and type(sent) in SCALARS and sent == back:
        return None
    own = _option_for(sent, hint)
    if own is not None and not _is_same_kind(sent, back, own):
        advice = "name its class in the annotation" if isinstance(sent, type(back)) else "the JSON fits both types"
        return Difference(
            "", f"is of type {type(sent).__name__}, and would come back as {type(back).__name__}: {advice}"
        )
    if (members := _members(sent, back, own or _option_for(back, hint))) is None:
        return _leaf_difference(sent, back, own is not None, in_record)
    for step, member, member_back, member_hint in members:
        if member_back is UNSET is not member:
            found: Difference | None = Difference("", "would be lost")
        else:
            found = difference(member, member_back, member_hint, in_record or is_record(type(sent)))
        if found:
            return Difference(step + found.path, _why_not_written(sent, step) or found.reason)
    return None


def _option_for(value: Any, hint: Any) -> Any:
    """The member of the annotation that the value is an instance of, or None."""
    fitting = []
    for option in options(hint):
        cls = dict if is_typed_dict(class_of(option)) else class_of(option)
        with suppress(TypeError):  # It is not a class, or is a protocol.
            if cls is not object and isinstance(value, cls):
                fitting.append(option)
    if len(fitting) > 1 and not has_fields(type(value)) and isinstance(value, (Mapping, *_SEQUENCES)):
        return _merged(fitting)
    return min(fitting, key=lambda option: class_of(option) is not class_of(type(value)), default=None)


def _merged(containers: list[Any]) -> Any:
    """`list[Cat | Dog]` for `list[Cat] | list[Dog]`."""
    first, rows = containers[0], [arguments(each) for each in containers]
    if class_of(first) not in (list, dict) or len(set(map(len, rows))) > 1 or not rows[0]:
        return dict if class_of(first) is dict or is_typed_dict(class_of(first)) else class_of(first)
    return class_of(first)[tuple(Union[column] for column in zip(*rows, strict=True))]  # noqa: UP007


def _is_same_kind(sent: Any, back: Any, own: Any) -> bool:
    if is_record(type(sent)):
        return class_of(type(sent)) is class_of(type(back))
    return isinstance(back, dict if is_typed_dict(class_of(own)) else class_of(own))


def _members(sent: Any, back: Any, hint: Any) -> Iterator[tuple[str, Any, Any, Any]] | None:
    """For each member of a container: the step to it, both its values, and its type."""
    if is_record(type(sent)):
        return _fields(sent, back, hint) if class_of(type(sent)) is class_of(type(back)) else None
    if isinstance(sent, Mapping) and is_record(type(back)):
        # The dict is being converted, but a record that it holds must stay whole.
        fields = attributes(back)
        return ((f".{key}", item, fields[key], Any) for key, item in sent.items() if key in fields)
    hints, each = field_hints(hint) if has_fields(hint) else {}, () if has_fields(hint) else arguments(hint)
    if isinstance(sent, Mapping) and isinstance(back, Mapping):
        if len(sent) != len(back) and not hints:
            return None
        return _items(sent, back, hints, *(each if len(each) == 2 else (Any, Any)))
    if isinstance(sent, _SEQUENCES) and isinstance(back, _SEQUENCES) and len(sent) == len(back):
        by_place = list(hints.values() or each)
        if len(by_place) != len(sent) or ... in by_place:
            by_place = [each[0] if each else Any] * len(sent)
        return ((f"[{n}]", *parts) for n, parts in enumerate(zip(sent, back, by_place, strict=True)))
    return None


def _items(sent: Any, back: Any, hints: Any, key_hint: Any, item_hint: Any) -> Iterator[tuple[str, Any, Any, Any]]:
    keys_back = [*back, *[UNSET] * len(sent)]
    for (key, item), key_back in zip(sent.items(), keys_back, strict=False):
        if key in back or hints:
            yield f"[{key!r:.80}]", item, back.get(key, UNSET), hints.get(key, item_hint)
        else:
            if key_hint is not Any or encode({key: None}) != encode({key_back: None}):  # Plain JSON has text keys.
                yield ".keys()", key, key_back, key_hint
            yield f"[{key!r:.80}]", item, back[key_back], item_hint


def _fields(sent: Any, back: Any, hint: Any) -> Iterator[tuple[str, Any, Any, Any]]:
    cls = type(sent)
    hints, fields = field_hints(hint if hint and not is_model(cls) else cls), attributes(back)
    ignored = [f.name for f in dataclasses.fields(cls) if not f.compare] if dataclasses.is_dataclass(cls) else []
    for name, member in attributes(sent).items():
        if name not in ignored and not (member is UNSET and is_model(cls)):
            yield f".{name}", member, fields[name], hints.get(name, Any)
    if is_model(cls):
        for name, member in (sent.model_extra or {}).items():
            yield f".{name}", member, (back.model_extra or {}).get(name, UNSET), Any
        for name in back.model_extra or ():
            if name not in (sent.model_extra or ()):
                yield f".{name}", UNSET, back.model_extra[name], Any
        for name, member in (sent.__pydantic_private__ or {}).items():
            yield f".{name}", member, (back.__pydantic_private__ or {}).get(name, UNSET), type(member)


def _leaf_difference(sent: Any, back: Any, is_named: bool, in_record: bool) -> Difference | None:
    if _is_equal(sent, back):
        return None
    if not is_named and not in_record:
        if isinstance(sent, SETS_AND_BYTES) and isinstance(back, list | str):
            return Difference("", f"is of type {type(sent).__name__}, which needs an annotation that says so")
        if not (isinstance(sent, int) and isinstance(back, float) and float(sent) != sent):
            return None
    elif not is_named:
        with suppress(NotJSON):
            if same(encode(sent, typed=True), encode(back, typed=True)):
                return None
    if hasattr(sent, "get_secret_value"):
        return Difference("", "is a secret, which is never logged")
    return Difference("", "would come back with another value, as when a validator or a serializer changes it")


def _is_equal(sent: Any, back: Any) -> bool:
    if isinstance(sent, datetime) and isinstance(back, datetime) and sent.tzinfo and back.tzinfo:
        return not sent - back  # In the hour that a clock repeats, `==` is false for any other time zone.
    with suppress(Exception):  # The `==` of an array is no bool.
        if type(sent) is type(back) and not any("__eq__" in vars(base) for base in type(sent).__mro__[:-1]):
            return checksum(sent) == checksum(back)  # Such as a lock or a client, which each instance makes anew.
        return bool(sent == back or (sent != sent and back != back))
    return type(sent) is type(back) and checksum(sent) == checksum(back)


def _why_not_written(record: Any, step: str) -> str | None:
    if getattr(pydantic_fields(type(record)).get(step[1:]), "exclude", False):
        return "is excluded, so it is not logged and would be lost"
    if step[1:] in (getattr(record, "__pydantic_private__", None) or ()):
        return "is private, so it is not logged and would be lost"
    return None
