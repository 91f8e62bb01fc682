"""Pydantic's `ValidationError`, which has neither `args` nor attributes, and is made only from its list of errors."""

import sys
from contextlib import suppress
from typing import Any

from ...topology.errors import NotJSON
from ...topology.values import decode, encode


def is_class(kind: type) -> bool:
    return kind is getattr(sys.modules.get("pydantic_core"), "ValidationError", None)


def attributes(error: Any) -> dict[str, object]:
    """The inputs are left out if the model hides them from its messages."""
    hides_input = "input_value=" not in str(error)
    errors = error.errors(include_url=False, include_input=not hides_input)
    for each in errors:
        each["input"] = _plain(each.get("input"))
        if "ctx" in each:
            each["ctx"] = {name: _plain(value) for name, value in each["ctx"].items()}
    return {"title": error.title, "errors": errors, "hide_input": hides_input}


def rebuild(kind: Any, attributes: dict[str, Any]) -> Exception | None:
    with suppress(LookupError):  # Release 0.1.0 logged none of these.
        errors = [_details(kind, each) for each in attributes["errors"]]
        error: Exception = kind.from_exception_data(attributes["title"], errors, hide_input=attributes["hide_input"])
        return error
    return None


def _details(kind: Any, logged: dict[str, Any]) -> dict[str, Any]:
    """One of Pydantic's own types of error if that gives the same message, and otherwise a custom one of that name."""
    details = logged | {"loc": tuple(logged["loc"])}
    with suppress(Exception):
        if kind.from_exception_data("", [details]).errors()[0]["msg"] == logged["msg"]:
            return details
    custom = sys.modules["pydantic_core"].PydanticCustomError
    return details | {"type": custom(logged["type"], logged["msg"], logged.get("ctx"))}


def _plain(value: object) -> object:
    try:
        return decode(encode(value))
    except NotJSON:
        return str(value) if isinstance(value, Exception) else f"<{type(value).__name__}>"
