"""Makes a decoder for any annotation, out of msgspec and, where the annotation uses it, Pydantic.

msgspec decodes the whole. Each part that it would refuse, or check less than was asked, is first replaced by a stand-in
class, for which msgspec calls our hook:

    Annotated[int, Field(le=14)], HttpUrl, Person | Firm     Pydantic validates it, and gives its schema.
    Cat | Dog, two dataclasses                               Each member is tried.
    Counter[int], and the other kinds of dict                A dict is decoded, and the class is called with it.
    A dataclass, a Struct or a TypedDict with such a field   Its fields are decoded, and the class is called with them.
"""

import dataclasses
import sys
import types
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import Annotated, Any, NamedTuple, get_origin

import msgspec
from msgspec import Meta, Struct

from ..records import is_model, is_pydantic, is_record
from ..values import Json
from .bound_values import members_of
from .fields import fields_of, given, is_field_info, show_defaults, struct_of, with_field_info
from .hints import (
    arguments,
    class_of,
    field_hints,
    has_fields,
    is_named_tuple,
    is_typed_dict,
    is_union,
    meaning,
    reachable,
    with_arguments,
)
from .schemas import StandIn, schema_of

_dump = msgspec.json.encode
_DICTS: dict[type, Callable[[Any], Any]] = {
    Counter: Counter,
    OrderedDict: OrderedDict,
    defaultdict: partial(defaultdict, None),  # Its factory is code, which JSON cannot hold.
}


class Decoder(NamedTuple):
    decode: Callable[[Json | bytes | str], Any]
    schema: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Decoders:
    """`lenient` also takes "3" for 3. With `keep_keys`, a TypedDict keeps the keys that it does not declare."""

    lenient: bool = False
    keep_keys: bool = False

    def of(self, hint: Any) -> Decoder:
        """Raises any exception if the type has no JSON form, since evaluating annotations runs the user's code."""
        return self._of_adapted(self._adapted(hint))

    def _of_adapted(self, hint: Any) -> Decoder:
        return Decoder(msgspec.json.Decoder(hint, strict=not self.lenient, dec_hook=_decode).decode, schema_of(hint))

    def _adapted(self, hint: Any) -> Any:
        parts = list(reachable(hint))
        uses_pydantic = any(map(_needs_pydantic, parts))
        keeps_keys = self.keep_keys and any(is_typed_dict(class_of(part)) for part in parts)
        if not (uses_pydantic or keeps_keys or any(map(_is_ambiguous, parts)) or any(map(_is_kind_of_dict, parts))):
            return hint
        named, hint = hint, meaning(hint)  # Only a type alias knows the names that its value refers to.
        inside = field_hints(hint).values() if has_fields(hint) else arguments(hint)
        if _is_for_pydantic(hint):
            if not any(map(_has_meta, parts)):  # Pydantic would ignore that.
                with suppress(Exception):
                    return self._by_pydantic(named)
            return self._by_pydantic(self._for_pydantic(hint))
        if hint in reachable(*inside) and (has_fields(hint) or not any(map(has_fields, parts))):
            # A stand-in cannot hold itself. Pydantic handles recursion, and msgspec says what it cannot decode.
            if not uses_pydantic:
                return hint
            if any(map(_has_meta, parts)):
                raise TypeError("a recursive type cannot have both msgspec's and Pydantic's constraints")
            return self._by_pydantic(hint)
        if has_fields(hint):
            return hint if is_model(hint) else self._by_fields(hint)
        if _is_kind_of_dict(hint):
            return self._by_dict(hint)
        if is_union(hint):
            union = with_arguments(hint, self._adapted)
            return self._by_members(hint) if _is_ambiguous(union) else union
        if _has_meta(hint) and isinstance(inner := self._adapted(hint.__origin__), StandIn):
            return Annotated[(inner, *hint.__metadata__)]
        return with_arguments(hint, self._adapted)

    def _by_pydantic(self, hint: Any) -> StandIn:
        adapter = sys.modules["pydantic"].TypeAdapter(hint)
        return StandIn.of(partial(_validated, adapter.validate_json), adapter.json_schema())

    def _for_pydantic(self, hint: Any) -> Any:
        """The hint, with a validator of ours for each part that Pydantic cannot check."""
        if is_pydantic(class_of(hint)) or not any(map(_needs_msgspec, reachable(hint))):
            return hint
        hint, theirs = meaning(hint), []
        if _has_meta(hint):
            theirs = [each for each in hint.__metadata__ if not isinstance(each, Meta)]
            hint = Annotated[(hint.__origin__, *(each for each in hint.__metadata__ if isinstance(each, Meta)))]
        elif not has_fields(hint):
            return with_arguments(hint, self._for_pydantic)
        decoder, pydantic = self.of(hint), sys.modules["pydantic"]
        shown = Annotated[Any, pydantic.WithJsonSchema(decoder.schema)]
        return Annotated[(Any, pydantic.PlainValidator(partial(_converted, decoder), shown), *theirs)]

    def _by_members(self, union: Any) -> StandIn:
        members = [self.of(each) for each in arguments(union)]

        def decode(data: Any) -> Any:
            fitting, faults = [], []
            for member in members:
                try:
                    fitting.append(_converted(member, data))
                except ValueError as error:
                    faults.append(f"{member.schema.get('title') or member.schema.get('type')}: {error}")
            if not fitting:
                raise ValueError(f"it fits no member of the union ({'; '.join(faults)})")
            if not isinstance(data, list | dict):
                return min(fitting, key=lambda value: type(value) is not type(data))
            return min(fitting, key=partial(_keys_dropped, data))

        stand_ins = [StandIn.of(decode, member.schema) for member in members]
        options = schema_of(tuple[*stand_ins])  # type: ignore[valid-type]
        return StandIn.of(
            decode, {"anyOf": options["prefixItems"]} | {k: options[k] for k in options.keys() & {"$defs"}}
        )

    def _by_dict(self, hint: Any) -> StandIn:
        cls, (key, item, *_) = class_of(hint), (*arguments(hint), Any, Any)
        decoder = self.of(dict[key, int | float if cls is Counter else item])  # type: ignore[valid-type,misc]
        return StandIn.of(lambda data: _DICTS[cls](_converted(decoder, data)), decoder.schema)

    def _by_fields(self, hint: Any) -> StandIn:
        cls = class_of(hint)
        fields = [with_field_info(field)._replace(key=field.key) for field in fields_of(hint)]
        config: dict[str, Any] = {"array_like": is_named_tuple(cls)}
        if issubclass(cls, Struct):
            names = ("tag", "tag_field", "array_like", "forbid_unknown_fields")
            config = {name: getattr(cls.__struct_config__, name) for name in names}
        adapted = [field._replace(hint=self._adapted(meaning(field.hint))) for field in fields]
        decoder = self._of_adapted(struct_of(cls.__name__, adapted, **config))
        show_defaults(decoder.schema, fields)
        if cls.__doc__ and not cls.__doc__.startswith(f"{cls.__name__}("):  # Python makes that one up.
            decoder.schema["description"] = cls.__doc__.strip()
        later = [f.name for f in dataclasses.fields(cls) if not f.init] if dataclasses.is_dataclass(cls) else []

        def decode(data: Any) -> Any:
            values = given(fields, _converted(decoder, data))
            if is_typed_dict(cls):
                return data | values if self.keep_keys else values
            record = cls(**{name: value for name, value in values.items() if name not in later})
            for name in values.keys() & later:
                object.__setattr__(record, name, values[name])
            return record

        return StandIn.of(decode, decoder.schema)


def _is_kind_of_dict(hint: Any) -> bool:
    return any(class_of(hint) is cls for cls in _DICTS)


def _is_for_pydantic(hint: Any) -> bool:
    if is_union(hint) and _is_ambiguous(hint):
        parts = list(reachable(hint))
        return any(is_pydantic(class_of(p)) or _has_pydantic_metadata(p) for p in parts) and not any(
            map(_needs_msgspec, parts)
        )
    return _has_pydantic_metadata(hint) or (is_pydantic(class_of(hint)) and not is_model(hint))


def _needs_pydantic(hint: Any) -> bool:
    """A model alone does not count, since msgspec passes it to our hook as it is."""
    cls = class_of(hint)
    if dataclasses.is_dataclass(cls) and any(is_field_info(field.default) for field in dataclasses.fields(cls)):
        return True
    return _is_for_pydantic(hint)


def _has_pydantic_metadata(hint: Any) -> bool:
    return get_origin(hint) is Annotated and "pydantic" in sys.modules and any(map(_is_pydantics, hint.__metadata__))


def _is_pydantics(metadata: object) -> bool:
    packages = {base.__module__.partition(".")[0] for base in type(metadata).__mro__}
    hooks = ("__get_pydantic_core_schema__", "__get_pydantic_json_schema__")
    return bool(packages & {"pydantic", "annotated_types"}) or any(hasattr(metadata, hook) for hook in hooks)


def _has_meta(hint: Any) -> bool:
    return get_origin(hint) is Annotated and any(isinstance(each, Meta) for each in hint.__metadata__)


def _needs_msgspec(hint: Any) -> bool:
    """Before Python 3.12, Pydantic refuses the standard library's TypedDict."""
    cls = class_of(hint)
    is_foreign_record = is_record(cls) and not is_pydantic(cls) and not dataclasses.is_dataclass(cls)
    return _has_meta(hint) or is_typed_dict(cls) or is_foreign_record


def _is_ambiguous(hint: Any) -> bool:
    """Whether this is a union whose members msgspec cannot tell apart, or that it cannot decode at all."""
    if not is_union(hint) or len(set(map(id, arguments(hint))) - {id(types.NoneType)}) < 2:
        return False
    with suppress(TypeError):
        msgspec.json.Decoder(hint)
        return False
    return True


def _keys_dropped(data: Any, value: Any) -> int:
    if isinstance(data, list):
        return sum(map(_keys_dropped, data, value)) if isinstance(value, list | tuple) else 0
    if not isinstance(data, dict) or (members := members_of(value)) is None:
        return 0
    return sum(_keys_dropped(item, members[key]) if key in members else 1 for key, item in data.items())


def _converted(decoder: Decoder, data: Any) -> Any:
    """msgspec adds the path only to a `ValueError` that is not one of its own."""
    try:
        return decoder.decode(_dump(data))
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def _validated(validate_json: Callable[[bytes], Any], data: Any, whole: str = "") -> Any:
    try:
        # A strict Pydantic type accepts a date or a tuple from JSON text, but not from decoded data.
        return validate_json(_dump(data))
    except ValueError as error:
        if not hasattr(error, "errors"):
            raise
        faults = ((".".join(map(str, each["loc"])) or whole, each["msg"]) for each in error.errors())
        raise ValueError("; ".join(": ".join(filter(None, fault)) for fault in faults)) from None


def _decode(cls: Any, data: Any) -> Any:
    if isinstance(cls, StandIn):
        return cls.decode(data)
    if is_model(cls):
        return _validated(cls.model_validate_json, data, cls.__name__)
    if issubclass(cls, PurePath):
        if not isinstance(data, str):
            raise TypeError(f"Expected `str`, got `{type(data).__name__}`")
        return cls(data)
    return data
