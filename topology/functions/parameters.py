"""A tool's parameters: the schema that a model is shown, and its arguments as the function's keyword arguments."""

from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Annotated, Any, get_origin

from msgspec import NODEFAULT, UNSET

from ..errors import NotJSON, ShapeError
from ..values import EMPTY_OBJECT, Json, decode, encode
from ..wording import listing, suggest
from .callables import bound_keywords, layers, resolve_annotation
from .fields import Field, given, show_defaults, struct_of, with_field_info
from .shapes import Shape

_BY_KEYWORD = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_ANY_OBJECT = Shape(dict[str, Any])


class Parameters:
    """With a `schema` of the user's, the keys that the function does not name go to its `**kwargs` as plain data.

    It appends each mistake to `errors`, and is then of no use.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        declared: Sequence[Parameter],
        notes: Mapping[str, str],
        schema: object,
        errors: list[str],
    ) -> None:
        # Keyword arguments that a partial has bound are hidden from the model.
        fixed = bound_keywords(fn)
        named = [each for each in declared if schema is None or each.kind is not each.VAR_KEYWORD]
        self._fields = [_field_of(each, fn, errors) for each in named if each.name not in fixed]
        self._keys = [field.key for field in self._fields]
        self._required = [field.key for field in self._fields if field.default is NODEFAULT]
        self._is_open = False
        self._reserved = {"ctx", *fixed, *(each.name for each in named)} - set(self._keys)
        self.defaults = {each.name: None if each.default is each.empty else each.default for each in named}
        """Every parameter that an approval rule may name, with its value if the model leaves it out."""
        self.schema = EMPTY_OBJECT
        if schema is not None:
            self._adopt(schema, errors, takes_rest=len(named) < len(declared))
        if errors:
            return
        self._needed, self._known = frozenset(self._required), frozenset(self._keys)
        struct = struct_of("Arguments", self._fields, forbid_unknown_fields=schema is None)
        self._shape = Shape(struct, lenient=True)
        if schema is None:
            self.schema = self._described(notes)

    def bind(self, arguments: str) -> dict[str, Any]:
        """Raises a `ShapeError` that tells the model what to correct."""
        data: dict[str, Any] = _ANY_OBJECT.decode(arguments)
        if not self._needed <= data.keys() <= self._known:
            self._check_keys(data)
        for field in self._fields:
            data.pop(field.key, None)
        return data | given(self._fields, self._shape.decode(arguments))

    def _check_keys(self, data: Mapping[str, Any]) -> None:
        unused = [key for key in self._keys if key not in data]
        unknown = [key for key in data if key not in self._keys and (not self._is_open or key in self._reserved)]
        errors = [f"unknown argument {key!r}{suggest(key, unused)}" for key in unknown]
        errors += [f"missing argument {key!r}" for key in self._required if key not in data]
        if errors:
            raise ShapeError(f"{'; '.join(errors)} (it takes {listing(self._keys) or 'no arguments'})")

    def values(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Each parameter that the model is offered, by its key in JSON, with its default if it was left out."""
        names = {key: key for key in self._keys} | {field.key: field.name for field in self._fields}
        return {key: kwargs[name] if name in kwargs else self._left_out(name) for key, name in names.items()}

    def _left_out(self, name: str) -> Any:
        if any(field.name == name for field in self._fields):
            return self.defaults[name]
        entry = decode(self.schema).get("properties", {}).get(name)
        return entry.get("default", UNSET) if isinstance(entry, dict) else UNSET

    def _described(self, notes: Mapping[str, str]) -> Json:
        schema = decode(self._shape.schema)
        del schema["title"]
        for field in self._fields:
            if note := notes.get(field.name):
                schema["properties"][field.key]["description"] = note
        show_defaults(schema, self._fields)
        return encode(schema)

    def _adopt(self, schema: object, errors: list[str], *, takes_rest: bool) -> None:
        try:
            root: Any = decode(encode(schema, "parameters")) if isinstance(schema, Mapping) else {"type": None}
        except NotJSON as error:
            return errors.append(str(error))
        properties, required = root.get("properties", {}), root.get("required", [])
        is_valid = isinstance(properties, dict) and isinstance(required, list) and set(map(type, required)) <= {str}
        if not is_valid or root.get("type", "object") != "object":
            return errors.append("parameters must be the JSON Schema of an object, as `model_json_schema()` gives")
        keys = list(dict.fromkeys([*properties, *required]))
        if extra := [key for key in keys if key in self._reserved or not (takes_rest or key in self._keys)]:
            errors.append(f"parameters has {listing(map(repr, extra))}, which the function cannot be given")
        if absent := [key for key in self._required if key not in keys]:
            errors.append(f"the function needs {listing(map(repr, absent))}, which parameters lacks")
        for key in keys:
            if key not in self._keys:
                self.defaults[key] = entry.get("default") if isinstance(entry := properties.get(key), dict) else None
        self._reserved |= set(self._keys) - set(keys)
        self._keys, self._required = keys, list(dict.fromkeys([*required, *self._required]))
        # A schema that lists its properties rarely means to allow others, though by default it does.
        is_plain_list = "properties" in root and not root.keys() & {"anyOf", "oneOf", "allOf", "patternProperties"}
        self._is_open = takes_rest and root.get("additionalProperties", not is_plain_list) is not False
        self.schema = encode({"type": "object"} | root)
        return None


def _field_of(parameter: Parameter, fn: Any, errors: list[str]) -> Field:
    name = parameter.name
    field = Field(name, name, Any, NODEFAULT if parameter.default is parameter.empty else parameter.default)
    if name == "ctx":
        errors.append("ctx must be its first positional parameter")
    elif parameter.kind not in _BY_KEYWORD:
        errors.append(f"a model passes each argument by name, but {name!r} is {parameter.kind.description}")
    else:
        try:
            if parameter.annotation is not parameter.empty:
                field = field._replace(hint=resolve_annotation(parameter.annotation, fn))
            field = with_field_info(field)
            if any(hasattr(layer, "raw_function") for layer in layers(fn)):
                field = _for_validate_call(field)
            if field.hint is not Any:
                Shape(field.hint)
        except Exception as error:  # Evaluating an annotation runs the user's code, which may raise anything.
            errors.append(f"the type of {name!r} is unusable: {error}")
    return field


def _for_validate_call(field: Field) -> Field:
    """`validate_call` takes arguments by their aliases, and runs the validators, which must not run twice."""
    if get_origin(hint := field.hint) is Annotated:
        kept = [each for each in hint.__metadata__ if type(each).__module__ != "pydantic.functional_validators"]
        hint = Annotated[(hint.__origin__, *kept)] if kept else hint.__origin__
    return field._replace(name=field.key, hint=hint)
