"""Records, which are instances of dataclasses, Structs, attrs classes and Pydantic models, and their fields.

Pydantic is the user's dependency. Its classes are recognised by their attributes, and it is never imported first.
"""

import dataclasses
import functools
import sys
from typing import Any

from msgspec import UNSET, Struct


def is_model(cls: object) -> bool:
    """Whether this is a Pydantic model."""
    return isinstance(cls, type) and hasattr(cls, "model_validate_json") and hasattr(cls, "model_json_schema")


def is_record(cls: object) -> bool:
    return isinstance(cls, type) and _is_record(cls)


@functools.lru_cache(1024)
def _is_record(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) or issubclass(cls, Struct) or hasattr(cls, "__attrs_attrs__") or is_model(cls)


def is_pydantic(cls: object) -> bool:
    """Whether Pydantic defines how this class is validated, as for a model, one of its dataclasses or `HttpUrl`."""
    marks = ("__get_pydantic_core_schema__", "__pydantic_validator__")
    return isinstance(cls, type) and "pydantic" in sys.modules and any(hasattr(cls, mark) for mark in marks)


def pydantic_fields(cls: Any) -> dict[str, Any]:
    """The `FieldInfo`s of a Pydantic model or dataclass. Any other class has none."""
    fields: dict[str, Any] | None = getattr(cls, "__pydantic_fields__", None)  # Models have it since Pydantic 2.10.
    return fields if fields is not None else cls.model_fields if is_model(cls) else {}


def attributes(record: Any) -> dict[str, Any]:
    """A record's fields by their names in Python. One that has no value is `UNSET`."""
    cls = type(record)
    if is_model(cls):  # Reading a deprecated field as an attribute would warn.
        return {name: vars(record).get(name, UNSET) for name in pydantic_fields(cls)}
    if isinstance(record, Struct):
        return {name: getattr(record, name, UNSET) for name in record.__struct_fields__}
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else cls.__attrs_attrs__
    return {field.name: getattr(record, field.name, UNSET) for field in fields}
