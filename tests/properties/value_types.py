"""Generated annotations, each with a strategy for its values.

A type is `lossy` if it has a feature that JSON or the log cannot keep. Only then may a value be refused.
"""

import dataclasses
import enum
import math
import types
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from pathlib import PurePosixPath
from typing import Annotated, Any, Generic, Literal, NamedTuple, NotRequired, TypedDict, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import typing_extensions
from hypothesis import strategies as st
from pydantic import AliasChoices, AliasPath, Field

T = TypeVar("T")


class Typed(NamedTuple):
    hint: Any
    values: st.SearchStrategy
    lossy: bool = False

    def __repr__(self):
        return repr(self.hint)


class Colour(enum.Enum):
    RED, GREEN = "red", "green"


class Level(enum.IntEnum):
    LOW, HIGH = 1, 2


TEXT = st.text(st.characters(codec="utf-8"), max_size=4)
MOMENTS = partial(st.datetimes, datetime(1980, 1, 1), datetime(2100, 1, 1))
KEYS = [
    Typed(str, TEXT),
    Typed(int, st.integers(-(2**63), 2**63 - 1)),
    Typed(Colour, st.sampled_from(Colour)),
    Typed(Level, st.sampled_from(Level)),
    Typed(date, st.dates()),
    Typed(UUID, st.uuids()),
]
LEAVES = [
    *KEYS,
    Typed(int, st.integers(-(10**40), 10**40)),
    Typed(bool, st.booleans()),
    Typed(float, st.floats(allow_nan=False, allow_infinity=False)),
    Typed(Literal["a", "b"], st.sampled_from("ab")),
    Typed(datetime, MOMENTS(timezones=st.sampled_from([None, UTC, ZoneInfo("Europe/Berlin")]))),
    Typed(time, st.times()),
    Typed(timedelta, st.timedeltas(timedelta(days=-9999), timedelta(days=9999))),
    Typed(Decimal, st.decimals(allow_nan=False, allow_infinity=False, places=3)),
    Typed(bytes, TEXT.map(str.encode)),
    Typed(PurePosixPath, st.sampled_from(["a/b", "/"]).map(PurePosixPath)),
    Typed(pydantic.HttpUrl, st.just(pydantic.HttpUrl("https://example.com/a"))),
    Typed(Annotated[int, Field(ge=0)], st.integers(0, 9)),
    Typed(int | str, st.integers() | st.sampled_from(["1", "x"])),
    Typed(float, st.sampled_from([math.nan, math.inf, 0.5]), lossy=True),
    Typed(bytes, st.binary(max_size=3), lossy=True),  # Pydantic writes bytes as UTF-8.
    Typed(date | str, st.dates() | st.dates().map(str), lossy=True),
    Typed(pydantic.SecretStr, TEXT.map(pydantic.SecretStr), lossy=True),
    Typed(dict[int | str, int], st.sampled_from([{1: 1, "1": 2}, {1: 1}, {"a": 1}]), lossy=True),
]


def list_of(item):
    return Typed(list[item.hint], st.lists(item.values, max_size=2), item.lossy)


def tuple_of(a, b):
    return Typed(tuple[a.hint, b.hint], st.tuples(a.values, b.values), a.lossy or b.lossy)


def set_of(kind, item):
    return Typed(kind[item.hint], st.sets(item.values, max_size=3).map(kind))


def dict_of(key, item):
    return Typed(dict[key.hint, item.hint], st.dictionaries(key.values, item.values, max_size=2), item.lossy)


def optional(item):
    return Typed(item.hint | None, st.none() | item.values, item.lossy)


def record(cls, a, b, lossy=False, hint=None):
    return Typed(hint or cls, st.builds(partial(cls), a=a.values, b=b.values), lossy or a.lossy or b.lossy)


def dataclass(feature, a, b):
    fields = [("a", T if feature == "generic" else a.hint), ("b", b.hint), ("c", int, 3)]
    bases = (Generic[T],) if feature == "generic" else ()
    doubling = {"__post_init__": lambda self: setattr(self, "c", self.c * 2)} if feature == "post_init" else {}
    options = {"frozen": feature == "frozen", "slots": feature == "slots"}
    cls = dataclasses.make_dataclass("Data", fields, bases=bases, namespace=doubling, **options)
    match feature:
        case "generic":
            return record(cls, a, b, hint=cls[a.hint])
        case "subclass":
            return record(dataclasses.make_dataclass("Sub", [("d", int, 4)], bases=(cls,)), a, b, True, cls)
        case "post_init":
            return record(cls, a, b, lossy=True)
        case "union":
            other = record(dataclasses.make_dataclass("Other", [("a", a.hint), ("b", b.hint)]), a, b)
            return Typed(other.hint | cls, other.values | record(cls, a, b).values, a.lossy or b.lossy)
    return record(cls, a, b)


def struct(config, a, b):
    return record(msgspec.defstruct("Struct", [("a", a.hint), ("b", b.hint), ("c_d", int, 3)], **config), a, b)


def typed_dict(make, a, b):
    cls = make("Dict", {"a": a.hint, "b": NotRequired[b.hint]})
    return Typed(cls, st.fixed_dictionaries({"a": a.values}, optional={"b": b.values}), a.lossy or b.lossy)


def named_tuple(a, b):
    return record(NamedTuple("Pair", [("a", a.hint), ("b", b.hint)]), a, b)


ALIASES = {
    "none": ({}, "n"),
    "alias": ({"alias": "N"}, "N"),
    "validation": ({"validation_alias": "N"}, "N"),
    "serialization": ({"serialization_alias": "N"}, "n"),
    "both": ({"validation_alias": "in", "serialization_alias": "out"}, "in"),
    "choices": ({"validation_alias": AliasChoices("x", "y")}, "y"),
    "path": ({"validation_alias": AliasPath("deep", "list", 1)}, "deep"),
}
LOSSY_FEATURES = ("excluded", "private", "scaling validator", "rounding serializer", "subclass")
FEATURES = ("plain", "computed", "extras", "strict", "generic", "idempotent validator", "union", *LOSSY_FEATURES)


def model(feature, alias, has_default, a, b):
    """`n` has the feature and the alias."""
    options, key = ALIASES[alias]
    config = {"extra": "allow" if feature == "extras" else "forbid" if feature == "computed" else "ignore"}
    n = Annotated[int, Field(strict=feature == "strict")]
    namespace = {
        "__annotations__": {"a": T if feature == "generic" else a.hint, "b": b.hint, "n": n},
        "n": Field(0 if has_default else ..., exclude=feature == "excluded", **options),
        "model_config": config,
    }
    namespace |= {
        "computed": {"twice": pydantic.computed_field(property(lambda self: self.n * 2), return_type=int)},
        "private": {"_seen": pydantic.PrivateAttr(0)},
        "idempotent validator": {"check": pydantic.field_validator("n")(lambda n: abs(n))},
        "scaling validator": {"check": pydantic.field_validator("n")(lambda n: n * 100)},
        "rounding serializer": {"write": pydantic.field_serializer("n")(lambda self, n: n // 2 * 2)},
    }.get(feature, {})
    bases = (pydantic.BaseModel, Generic[T]) if feature == "generic" else (pydantic.BaseModel,)
    hint = cls = types.new_class("Model", bases, exec_body=lambda body: body.update(namespace))
    if feature == "generic":
        hint = cls = cls[a.hint]
    elif feature == "subclass":
        cls = pydantic.create_model("Sub", __base__=cls, d=(int, 4))
    elif feature == "union":
        hint = pydantic.create_model("Other", z=(int, ...)) | cls

    def make(a, b, n):
        given = {key: {"list": [None, n]} if alias == "path" else n} | ({"more": [n]} if feature == "extras" else {})
        made = cls(a=a, b=b, **given)
        if feature == "private":
            made._seen = n
        return made

    values = st.builds(make, a.values, b.values, st.integers(0, 5))
    return Typed(hint, values, feature in LOSSY_FEATURES or a.lossy or b.lossy)


def pydantic_dataclass(alias, a, b):
    options, key = ALIASES[alias]
    cls = dataclasses.make_dataclass("Checked", [("a", a.hint), ("b", b.hint), ("n", int, Field(0, **options))])
    cls = pydantic.dataclasses.dataclass(cls)
    return Typed(cls, st.builds(lambda a, b: cls(a=a, b=b, **{key: 7}), a.values, b.values), a.lossy or b.lossy)


@st.composite
def annotations(draw, depth, in_pydantic=False):
    """Inside a Pydantic class there are only the types that Pydantic itself takes."""
    inner, keys = annotations(depth - 1, in_pydantic), st.sampled_from(KEYS)
    match draw(st.sampled_from(["leaf", "list", "optional", "tuple", "dict", "set", *["record"] * 6])) if depth else "":
        case "list":
            return list_of(draw(inner))
        case "optional":
            return optional(draw(inner))
        case "tuple":
            return tuple_of(draw(inner), draw(inner))
        case "dict":
            return dict_of(draw(keys), draw(inner))
        case "set":
            return set_of(draw(st.sampled_from([set, frozenset])), draw(keys))
        case "record":
            kinds = ["model", "model", "checked", "dataclass", "typed_dict", "named_tuple", "struct"]
            return draw(records(kinds[:-1] if in_pydantic else kinds, depth, in_pydantic))
    return draw(st.sampled_from(LEAVES))


@st.composite
def records(draw, kinds, depth, in_pydantic=False):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    kind = pick(*kinds)
    a, b = (draw(annotations(depth - 1, in_pydantic or kind in ("model", "checked"))) for _ in "ab")
    match kind:
        case "model":
            return model(pick(*FEATURES), pick(*ALIASES), pick(True, False), a, b)
        case "checked":
            return pydantic_dataclass(pick("none", "alias", "both"), a, b)
        case "dataclass":
            return dataclass(pick("plain", "frozen", "slots", "generic", "subclass", "union", "post_init"), a, b)
        case "typed_dict":
            return typed_dict(typing_extensions.TypedDict if in_pydantic else TypedDict, a, b)
        case "named_tuple":
            return named_tuple(a, b)
    return struct(pick({}, {"rename": "camel"}, {"omit_defaults": True}, {"array_like": True}, {"tag": True}), a, b)


@st.composite
def with_a_value(draw, types):
    typed = draw(types)
    return typed, draw(typed.values)
