"""Pydantic may write a field under one key and read it from another, and would then give the field its default."""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import UNSET, Struct

from ..records import attributes, is_record, pydantic_fields

Path = list[Any]
"""Keys and indexes."""


def located(value: Any, data: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Each member of a value, with the list or the dict in its plain `data` that holds it, and its key there."""
    if getattr(value, "__pydantic_root_model__", False):
        yield from located(value.root, data)
    elif isinstance(data, list) and isinstance(value, list | tuple) and len(data) == len(value):
        yield from ((member, data, index) for index, member in enumerate(value))
    elif isinstance(data, dict) and isinstance(value, Mapping) and len(data) == len(value):
        for (key, member), text in zip(value.items(), list(data), strict=True):
            yield member, data, key if key in data else text
    elif isinstance(data, dict) and is_record(cls := type(value)):
        infos = pydantic_fields(cls)
        renamed = cls.__struct_encode_fields__ if isinstance(value, Struct) else attributes(value)
        for (name, member), key in zip(attributes(value).items(), renamed, strict=True):
            paths = [*_read_from(cls, name), *_written_to(cls, name)] if name in infos else [[key]]
            for *head, last in paths:
                if _at(data, [*head, last]) is not UNSET:
                    yield member, _at(data, head), last
                    break


def move_keys(value: Any, data: Any, *, unset_only: bool = False) -> bool:
    """Move each field in `data` from where its class writes it to where it reads it. Says whether any has moved.

    `value` tells which part has which class. With `unset_only`, a field that it was given anyway is left alone.
    """
    moved = False
    if isinstance(data, dict) and (infos := pydantic_fields(cls := type(value))):
        reads = {name: _read_from(cls, name) for name in infos}
        taken = {path[0] for paths in reads.values() for path in paths}
        for name in infos.keys() - (getattr(value, "model_fields_set", ()) if unset_only else ()):
            keys = [key for (key,) in _written_to(cls, name) if key in data and key not in taken]
            if keys and all(_at(data, path) is UNSET for path in reads[name]):
                moved |= _put(data, reads[name][0], data[keys[0]])
                del data[keys[0]]
    for member, holder, key in located(value, data):
        if isinstance(holder[key], list | dict):
            moved |= move_keys(member, holder[key], unset_only=unset_only)
    return moved


def _written_to(cls: Any, name: str) -> list[Path]:
    return [[key] for key in (pydantic_fields(cls)[name].serialization_alias, name) if key]


def _read_from(cls: Any, name: str) -> list[Path]:
    alias = pydantic_fields(cls)[name].validation_alias
    config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
    if alias is None or config.get("validate_by_alias") is False:
        return [[name]]
    paths: list[Path] = [[each] if isinstance(each, str) else each.path for each in getattr(alias, "choices", [alias])]
    return [*paths, [name]] if config.get("validate_by_name") or config.get("populate_by_name") else paths


def _at(data: Any, path: Path) -> Any:
    for key in path:
        try:
            data = data[key] if isinstance(data, list | dict) else UNSET
        except (LookupError, TypeError):
            return UNSET
    return data


def _put(data: Any, path: Path, member: object) -> bool:
    """Makes the lists and dicts on the way."""
    key, *rest = path
    if not isinstance(data, dict if isinstance(key, str) else list):
        return False
    if isinstance(data, list):
        data += [None] * (max(key + 1, -key) - len(data))
    if not rest:
        data[key] = member
        return True
    if _at(data, [key]) in (UNSET, None):
        data[key] = {} if isinstance(rest[0], str) else []
    return _put(data[key], rest, member)
