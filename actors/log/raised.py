"""A step's exception as the log stores it, so that replay can raise it again."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from types import MemberDescriptorType
from typing import Any, NoReturn
from uuid import UUID

from msgspec import convert, field

from ...topology.errors import NotJSON
from ...topology.values import NULL, Json, decode, encode
from ..errors import StepError
from ..masking import masked_json
from ..message import Name, Readable, decoded
from . import validation_errors
from .failure import PACKAGE, Failure, storable

MAX_GROUP_DEPTH = 10
"""An exception group that lies deeper than this in others is logged without its members."""
_SCALARS = (Enum, Decimal, UUID, PurePath, date, time, timedelta)


class Raised(Readable, frozen=True, omit_defaults=True):
    """Enough of an exception to raise it again: its classes as `module:name`, nearest first, and its JSON parts."""

    classes: tuple[Name, ...]
    args_json: Json = field(name="args")
    attributes_json: Json = field(name="attributes")
    missing: tuple[Name, ...] | None = None
    """The attributes that have no JSON form. None if release 0.1.0 logged it, whose handlers must see what they saw."""
    members: "tuple[tuple[Raised, Failure], ...]" = ()
    """Those of an exception group."""
    types: tuple[tuple[Name, Name], ...] = ()
    """The name and the class of each attribute that JSON holds as a plain scalar, such as an enum's member."""
    args = decoded("args_json")
    attributes = decoded("attributes_json")

    @classmethod
    def of(cls, error: BaseException, depth: int = 0) -> "Raised":
        classes, values = tuple(map(_name_of, type(error).__mro__[:-2])), _attributes(error)
        forms = {name: _json_form(value) for name, value in values.items()}
        types = tuple((name, _name_of(type(value))) for name, value in values.items() if isinstance(value, _SCALARS))
        missing = tuple(name for name, form in forms.items() if form is None)
        # Only the values are masked. A password such as "password" must not rename an attribute.
        attributes = _json_form({name: decode(masked_json(form)) for name, form in forms.items() if form is not None})
        if attributes is None:
            attributes, missing = encode({}), tuple(forms)
        group = error.exceptions if isinstance(error, BaseExceptionGroup) and depth < MAX_GROUP_DEPTH else ()
        members = tuple((cls.of(each, depth + 1), Failure.of(each)) for each in group)
        return cls(classes, masked_json(_json_form(error.args) or NULL), attributes, missing, members, types)

    def rebuild(self, failure: Failure) -> Exception:
        """An exception with the same message, of the nearest class that is loaded."""
        for found in (found for name in self.classes for found in _classes_named(name)):
            if (error := self._instance(found, failure.message)) is not None:
                return error
        return Exception(failure.message) if self.classes == ("builtins:Exception",) else StepError(failure.cause)

    def _instance(self, kind: type[Exception], message: str) -> Exception | None:
        if validation_errors.is_class(kind):
            return validation_errors.rebuild(kind, self.attributes)
        members = [raised.rebuild(failure) for raised, failure in self.members]
        candidates = [[self.attributes.get("message"), members]] if members else [self.args, [message]]
        for args in () if self.missing else candidates:
            with suppress(Exception):
                if storable(str(error := self._filled(kind, args))) == message:
                    return error
        for args in () if self.missing is None else candidates:
            with suppress(Exception):
                return self._filled(_incomplete(kind, message, self.missing or ()), args)
        return None

    def _filled(self, kind: type[Exception], args: list[Any]) -> Exception:
        # The constructor is never called: what it takes has no fixed relation to `args`.
        error = kind.__new__(kind, *args)
        error.args = tuple(args)
        for name, value in self._typed_attributes().items():
            if isinstance(slot := getattr(kind, name, None), MemberDescriptorType):
                with suppress(AttributeError):  # It is read-only, and so comes from `args`.
                    slot.__set__(error, value)
            else:
                vars(error)[name] = value
        return error

    def _typed_attributes(self) -> dict[str, Any]:
        """One whose class cannot be found, as when it is local to a function, stays plain."""
        attributes: dict[str, Any] = self.attributes
        for name, class_name in self.types:
            for cls in _classes_named(class_name, _SCALARS):
                with suppress(LookupError, ValueError):
                    attributes[name] = convert(attributes[name], cls, dec_hook=lambda cls, text: cls(text))
        return attributes


def _name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _attributes(error: BaseException) -> dict[str, object]:
    """Also those in slots, such as an `OSError`'s `errno` and `filename`."""
    if validation_errors.is_class(type(error)):
        return validation_errors.attributes(error)
    slots = [
        name
        for base in type(error).__mro__[:-2]
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType) and name not in ("obj", "exceptions")
    ]
    return {name: value for name in slots if (value := getattr(error, name, None)) is not None} | vars(error)


class _NotLogged:
    """Stands for an attribute that the log could not hold. A handler may still assign to it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, error: object, kind: type) -> NoReturn:
        raise AttributeError(
            f"this {kind.__name__} was rebuilt from the log, which cannot hold its `{self._name}`; handle the "
            "exception inside the step, and return or raise what the agent needs"
        )


class _EqualToBase(type):
    """So that `type(error) == HTTPStatusError` holds, as does a look-up by class."""

    def __eq__(cls, other: object) -> bool:
        return cls.__base__ is (other.__base__ if isinstance(other, _EqualToBase) else other)

    def __hash__(cls) -> int:
        return hash(cls.__base__)


def _incomplete(kind: type[Exception], message: str, missing: tuple[str, ...]) -> Any:
    """A subclass of the same name, which has the message and explains the attributes that it lacks."""
    properties = [name[1:] for name in missing if name[0] == "_" and isinstance(getattr(kind, name[1:], 0), property)]
    namespace = {
        **{name: _NotLogged(name) for name in (*missing, *properties) if not name.startswith("__")},
        "__str__": lambda self: message,
        "__reduce__": lambda self: (kind.__new__, (kind, *self.args), vars(self)),
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
    }
    if hasattr(kind, "__getattr__"):  # That of urllib's `HTTPError` raises `KeyError` once it has lost its file.
        namespace["__getattr__"] = _getattr_of(kind)
    metaclass: Any = _EqualToBase if type(kind) is type else type(kind)
    return metaclass(kind.__name__, (kind,), namespace)


def _getattr_of(kind: Any) -> Callable[[object, str], object]:
    def look_up(error: object, name: str) -> object:
        with suppress(Exception):
            return kind.__getattr__(error, name)
        return _NotLogged(name).__get__(error, kind)

    return look_up


def _classes_named(name: str, base: type | tuple[type, ...] = Exception) -> Iterator[Any]:
    """One of tellask's own classes is looked for in all of its modules, since it may have moved after it was logged."""
    module, _, path = name.partition(":")
    is_ours = module.startswith(f"{PACKAGE}.")
    for each in [module, *(other for other in list(sys.modules) if is_ours and other.startswith(f"{PACKAGE}."))]:
        found: object = sys.modules.get(each)
        for part in path.split("."):
            found = getattr(found, part, None)
        if isinstance(found, type) and issubclass(found, base) and found is not Exception:
            yield found


def _json_form(value: object) -> Json | None:
    try:
        return encode(value)
    except NotJSON:
        return None
