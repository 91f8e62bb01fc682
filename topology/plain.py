"""Converts Python objects to plain data, and refuses what JSON would change silently, such as NaN to null."""

import dataclasses
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from enum import Enum
from functools import lru_cache, partial
from pathlib import PurePath
from typing import Any

import msgspec
from msgspec import UNSET, Struct

from .records import attributes, is_model, is_pydantic, is_record

SCALARS = frozenset({str, int, bool, type(None)})
MAX_DIGITS = 4300
"""The longest integer that msgspec reads, counting a minus sign."""
SMALLEST, LARGEST = 1 - 10 ** (MAX_DIGITS - 1), 10**MAX_DIGITS - 1
_SETS = (set, frozenset)
SETS_AND_BYTES = (*_SETS, bytes, bytearray, memoryview)
_MINUTE = timedelta(minutes=1)


class ListLike(Sequence[Any]):
    """A sequence that is written as a list. Others are refused, since a `range` may be of any length at no cost."""


_SEQUENCES = (list, tuple, ListLike)
_COLLECTIONS = (dict, *_SEQUENCES, Mapping)


class NoJsonForm(Exception):
    """A part of a value has no JSON form. Each container that the error leaves adds its key to `path`."""

    def __init__(self, what: str, why: str = "") -> None:
        self.what, self.why, self.path = what, why, ""

    def __str__(self) -> str:
        return f"{self.what}{f' at {self.path}' if self.path else ''}{self.why}"


class Converter:
    """Converts one value. An object that it holds many times is converted once, and the results are shared too.

    `check` is given each record before Pydantic writes it, which nothing could interrupt. With `for_validation`,
    Pydantic leaves out computed fields, and writes `Json` fields as text.
    """

    def __init__(self, check: Callable[[object], None], *, for_validation: bool = False) -> None:
        self._check = check
        self._for_validation = for_validation
        self._done: dict[tuple[int, bool], tuple[object, object]] = {}

    def convert(self, value: Any, typed: bool = False) -> Any:
        """Sets and bytes are taken only where they are `typed`: in a record, or under an annotation."""
        if type(value) in SCALARS:
            if type(value) is int and not SMALLEST <= value <= LARGEST:
                raise NoJsonForm("an integer", f" has more than {MAX_DIGITS:,} digits")
            return value
        if isinstance(value, float):
            if not math.isfinite(value):
                raise NoJsonForm(f"JSON has no {value}")
            return float(value)
        if done := self._done.get((id(value), typed)):
            return done[1]
        form: Any
        key: object = None
        if isinstance(value, _SETS):
            if not typed:
                raise NoJsonForm("a set", " has no order; use sorted(...)")
            form = _in_order([self.convert(item, typed) for item in value])
        elif isinstance(value, SETS_AND_BYTES) and not typed:
            raise NoJsonForm("bytes", " are not text; decode them, or use base64")
        elif not isinstance(value, _COLLECTIONS):
            form = self.convert(self._unpack(value), typed or is_record(type(value)))
        else:
            try:
                if not isinstance(value, _SEQUENCES):
                    form = {}
                    for key, item in value.items():
                        if (text := key if type(key) is str else _key_text(key)) in form:
                            raise NoJsonForm("the key", f" is the same as another once both are text, {text!r:.80}")
                        form[text] = self.convert(item, typed)
                else:
                    form = []
                    for key, item in enumerate(value):  # noqa: B007
                        form.append(self.convert(item, typed))
            except NoJsonForm as error:
                error.path = f"[{key!r:.80}]{error.path}"
                raise
        self._done[id(value), typed] = value, form  # Holding the value keeps its id from being used again.
        return form

    def _unpack(self, value: Any) -> object:
        """Something simpler that stands for the value."""
        cls = type(value)
        if isinstance(value, Enum):
            return value.value
        if isinstance(value, Struct):
            return _struct_form(value)
        if is_model(cls) or (self._for_validation and is_pydantic(cls) and is_record(cls)):
            return self._dumped(value)
        if dataclasses.is_dataclass(cls):
            return {name: member for name, member in attributes(value).items() if member is not UNSET}
        if isinstance(value, datetime) and value.tzinfo and (value.utcoffset() or _MINUTE) % _MINUTE:
            return value.isoformat()  # msgspec would round the offset, which old dates have to the second.
        return msgspec.to_builtins(value, enc_hook=_foreign_form)

    def _dumped(self, record: Any) -> object:
        options = {"by_alias": True, **({"round_trip": True} if self._for_validation else {})}
        serializer = type(record).__pydantic_serializer__
        dump = record.model_dump if is_model(type(record)) else partial(serializer.to_python, record)
        try:
            self._check(record)
        except RecursionError as too_deep:  # A serializer may still leave out the part that leads back to the record.
            try:
                return dump(mode="json", **options)
            except ValueError:
                raise too_deep from None
        form = dump(mode="json", **options)
        with suppress(TypeError, ValueError):  # A set of models has only a JSON form, since a dict cannot be hashed.
            return _corrected(form, serializer.to_python(record, warnings=False, **options), type(record))
        return form


def _struct_form(value: Struct) -> object:
    config, members = value.__struct_config__, attributes(value)
    tag = {config.tag_field: config.tag} if config.tag_field else {}
    if config.array_like:
        return [*tag.values(), *members.values()]
    if config.omit_defaults:  # By msgspec's rule: the very default, or an empty collection of the default's type.
        for field in msgspec.structs.fields(value):
            member = members[field.name]
            is_empty = field.default_factory is type(member) and type(member) in (list, set, dict) and not member
            if member is field.default or is_empty:
                members[field.name] = UNSET
    named = zip(value.__struct_encode_fields__, members.values(), strict=True)
    return tag | {key: member for key, member in named if member is not UNSET}


def _corrected(form: Any, original: Any, cls: type) -> Any:
    """Pydantic's JSON form, less what it does silently: null for NaN, one key for two, and sets in any order."""
    if form is None and isinstance(original, float) and not math.isfinite(original):
        return original
    if type(form) is list:
        if isinstance(original, _SETS):
            return form if _has_json_serializer(cls) else _in_order(form)
        if isinstance(original, _SEQUENCES) and len(form) == len(original):
            return [_corrected(item, other, cls) for item, other in zip(form, original, strict=True)]
    elif type(form) is dict and isinstance(original, dict):
        if len(form) == len(original):
            pairs = zip(form.items(), original.values(), strict=True)
            return {key: _corrected(item, other, cls) for (key, item), other in pairs}
        for key in original:
            if not isinstance(key, str) and str(key) in original:
                raise NoJsonForm(f"the keys {key!r:.80} and {str(key)!r:.80} are the same as text")
    return form


@lru_cache(1024)
def _has_json_serializer(cls: Any) -> bool:
    """Whether the user's code, and not Pydantic, may have chosen the order in which a set is written."""
    parts = [cls.__pydantic_core_schema__]
    for part in parts:
        if isinstance(part, dict):
            is_users = not getattr(part.get("function"), "__module__", "pydantic").startswith(("pydantic", "builtins"))
            if is_users and str(part.get("when_used")).startswith("json"):
                return True
            parts += (each for key, each in part.items() if key not in ("default", "metadata"))
        elif isinstance(part, list):
            parts += part
    return False


def _in_order(items: list[Any]) -> list[Any]:
    """The order of a set differs from one process to the next, and a replay must write the same JSON."""
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=repr)


def _key_text(key: object) -> str:
    try:
        if key is None or isinstance(key, bool | tuple):
            raise TypeError
        [text] = msgspec.json.decode(msgspec.json.encode({key: None}, enc_hook=_foreign_form))
    except (TypeError, NoJsonForm):
        raise NoJsonForm(f"a key of type {type(key).__name__}", " has no form as text") from None
    return str(text)


def _foreign_form(value: Any) -> object:
    """The plain value behind a type that msgspec does not know. Its library is never imported here."""
    cls = type(value)
    if hasattr(cls, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    for base in (str, int, float):
        if isinstance(value, base):
            return base(value)
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, date | timedelta):  # Such as pandas' Timestamp.
        return _time_form(value)
    if cls.__module__ == "numpy" and hasattr(value, "tolist") and (form := _numpy_form(value)) is not UNSET:
        return form
    if is_pydantic(cls):  # Such as HttpUrl. A secret is written as asterisks, and so does not pass.
        adapter = sys.modules["pydantic"].TypeAdapter(cls)
        if adapter.validate_json(text := adapter.dump_json(value)) == value:
            return msgspec.json.decode(text)
    raise NoJsonForm(f"it holds an object of type {cls.__name__}")


def _time_form(value: date | timedelta) -> object:
    if value != value:
        raise NoJsonForm(f"JSON has no {value}")
    if isinstance(value, timedelta):
        if (span := timedelta(value.days, value.seconds, value.microseconds)) != value:
            raise NoJsonForm(f"the duration {value}", " is finer than a microsecond; round it")
        return span
    if isinstance(value, datetime) and not getattr(value, "nanosecond", 0):
        return datetime.combine(value.date(), value.timetz())
    return value.isoformat()


def _numpy_form(value: Any) -> object:
    # For a time in nanoseconds, `tolist` would give a bare integer.
    if (kind := value.dtype.kind) in "Mm" and value.dtype.name != "datetime64[D]":
        exact, value = value, value.astype(f"{kind}8[us]")
        if not (value == exact).all():
            raise NoJsonForm(f"a {exact.dtype.name}", " is NaT, or finer than a microsecond")
    form = value.tolist()
    return UNSET if type(form) is type(value) else form
