"""A step's exception as the log stores it, so that replay can raise it again."""

import sys
from collections.abc import Iterator
from contextlib import suppress

from msgspec import field

from ...topology.errors import NotJSON
from ...topology.values import NULL, Json, encode
from ..errors import StepError
from ..masking import masked_json
from ..message import Readable, decoded
from .failure import PACKAGE, Failure, storable


class Raised(Readable, frozen=True):
    """Enough of an exception to raise it again: its classes as `module:name`, nearest first, and its JSON parts."""

    classes: tuple[str, ...]
    args_json: Json = field(name="args")
    attributes_json: Json = field(name="attributes")
    args = decoded("args_json")
    attributes = decoded("attributes_json")

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        classes = tuple(f"{base.__module__}:{base.__qualname__}" for base in type(error).__mro__[:-2])
        attributes = {name: value for name, value in vars(error).items() if _json_or_null(value) != NULL}
        return cls(classes, masked_json(_json_or_null(error.args)), masked_json(encode(attributes)))

    def rebuild(self, failure: Failure) -> Exception:
        """An exception with the same message, of the nearest class that is loaded and can carry that message."""
        for found in (found for name in self.classes for found in _classes_named(name)):
            if (error := self._instance(found, failure.message)) is not None:
                return error
        return Exception(failure.message) if self.classes == ("builtins:Exception",) else StepError(failure.cause)

    def _instance(self, kind: type[Exception], message: str) -> Exception | None:
        # The constructor is never called: what it takes has no fixed relation to `args`.
        for args in (self.args, [message]):
            with suppress(Exception):
                error = kind.__new__(kind, *args)
                error.args = tuple(args)
                vars(error).update(self.attributes)
                if storable(str(error)) == message:
                    return error
        return None


def _classes_named(name: str) -> Iterator[type[Exception]]:
    """One of tellask's own classes is looked for in all of its modules, since it may have moved after it was logged."""
    module, _, path = name.partition(":")
    is_ours = module.startswith(f"{PACKAGE}.")
    for each in [module, *(other for other in list(sys.modules) if is_ours and other.startswith(f"{PACKAGE}."))]:
        found: object = sys.modules.get(each)
        for part in path.split("."):
            found = getattr(found, part, None)
        if isinstance(found, type) and issubclass(found, Exception) and found is not Exception:
            yield found


def _json_or_null(value: object) -> Json:
    try:
        return encode(value)
    except NotJSON:
        return NULL
