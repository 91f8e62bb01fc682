"""Users' functions as the runtime calls them: tools, and the checks on function agents and reducers."""

import functools
import inspect
import math
import types
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any, Self, TypeVar, overload

from msgspec import Struct

from ..errors import ShapeError, SignatureError
from ..values import Json
from ..wording import listing
from .callables import innermost, layers, signature
from .docstrings import split_docstring
from .parameters import Parameters
from .shapes import Shape, annotation_shape
from .tool_names import NAME, NAME_RULE

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = "__tellask_tool__"
_BY_POSITION = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.POSITIONAL_ONLY)


class _Options(Struct, frozen=True):
    idempotent: bool = False
    needs_approval: bool | Callable[..., object] = False
    timeout: float | None = None
    name: str | None = None
    max_output: int | None = None
    polls: bool = False
    description: str | None = None
    parameters: Mapping[str, Any] | None = None


@overload
def tool(fn: F, /) -> F: ...
@overload
def tool(
    *,
    idempotent: bool = False,
    needs_approval: bool | Callable[..., object] = False,
    timeout: float | None = None,
    name: str | None = None,
    max_output: int | None = None,
    polls: bool = False,
    description: str | None = None,
    parameters: Mapping[str, Any] | None = None,
) -> Callable[[F], F]: ...
def tool(
    fn: Any = None,
    /,
    *,
    idempotent: bool = False,
    needs_approval: bool | Callable[..., object] = False,
    timeout: float | None = None,
    name: str | None = None,
    max_output: int | None = None,
    polls: bool = False,
    description: str | None = None,
    parameters: Mapping[str, Any] | None = None,
) -> Any:
    """Set a tool's options. The result is called just as the function is.

    They apply only to a model's calls. With `needs_approval` or `timeout`, it is refused as an agent's `run`, a
    reducer or a step.

    Args:
        idempotent: Whether a call whose outcome was lost in a crash may run again.
        needs_approval: Whether a call waits for approval, or a function of its arguments that says so.
        timeout: How many seconds a call may take.
        name: What the model calls the tool, if not by the function's name.
        max_output: How many characters of a result the model is shown. It can page through the rest, or search it.
        polls: Whether the model may repeat a call that keeps giving the same result.
        description: What the model is told of the tool, if not the docstring.
        parameters: The JSON Schema that the model is shown, for an adapter that takes `**arguments`.
    """
    options = _Options(idempotent, needs_approval, timeout, name, max_output, polls, description, parameters)
    return functools.partial(_with_options, options) if fn is None else _with_options(options, fn)


def _with_options(options: _Options, fn: Any) -> Any:
    """Attach the options to a copy of `fn`, so that one function can be two tools with different options."""
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(_with_options(options, fn.__func__))
    if not callable(fn):
        raise SignatureError(f"@tool takes its options by keyword, as in @tool(name=...), but was given {fn!r}")
    copy: Any
    if isinstance(fn, types.FunctionType):
        copy = types.FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
        copy.__kwdefaults__ = fn.__kwdefaults__
        functools.update_wrapper(copy, fn)
        del copy.__wrapped__
        vars(copy).update(vars(fn))
    else:
        copy = functools.partial(fn)
    setattr(copy, _OPTIONS, options)
    return copy


def is_async(fn: Callable[..., Any]) -> bool:
    """Whether `fn` is a coroutine function, or a partial, method or callable object that wraps one."""
    if type(fn) is types.FunctionType and not vars(fn):
        return bool(fn.__code__.co_flags & inspect.CO_COROUTINE)
    return any(map(inspect.iscoroutinefunction, layers(fn, decorators=False)))


def is_async_generator(fn: Callable[..., Any]) -> bool:
    return any(map(inspect.isasyncgenfunction, layers(fn)))


def check_call(fn: Any, *arguments: str, yields: bool = False) -> None:
    """Raise `SignatureError` unless `fn` takes these positional arguments, and returns one result or `yields` many."""
    if not (yields and callable(fn)):
        _check_returns_once(fn)
    elif is_async(fn):
        raise SignatureError(f"{_name_of(fn)} must yield its items, not return them")
    # A decorator that takes *args passes them on, so check the function inside it. Otherwise check the decorator's own
    # signature, since it may supply further arguments itself.
    outer, inner = signature(fn, follow_wrapped=False), signature(fn)
    passes_on = outer is None or any(each.kind is each.VAR_POSITIONAL for each in outer.parameters.values())
    if (found := inner if passes_on else outer) is None:
        return
    try:
        found.bind(*arguments)
    except TypeError:
        raise SignatureError(
            f"{_name_of(fn)}({', '.join(found.parameters)}) cannot be called with ({', '.join(arguments)})"
        ) from None


def skipped_safeguards(fn: Any) -> str | None:
    """An error message if `fn` has a `@tool` approval or timeout, which are enforced only when a model calls it."""
    if type(fn) is types.FunctionType and not vars(fn):
        return None
    options = _options_of(fn)
    given = {"needs_approval": options.needs_approval is not False, "timeout": options.timeout is not None}
    if not any(given.values()):
        return None
    name = _name_of(fn)
    return (
        f"{name} has {listing(key for key in given if given[key])} from @tool, which only a model's call obeys; "
        f"list it under an llm agent's `tools`, or give tellask.tool({name}), a copy with no options"
    )


def _options_of(fn: Any) -> _Options:
    for layer in layers(fn):
        if isinstance(options := getattr(layer, _OPTIONS, None), _Options):
            return options
    return _Options()


def input_shape(fn: Callable[..., Any]) -> Shape | None:
    """The shape of a function agent's second parameter."""
    found = signature(fn)
    positional = [each for each in found.parameters.values() if each.kind in _BY_POSITION] if found else []
    return annotation_shape(positional[1].annotation, fn) if len(positional) > 1 else None


class ToolSignature(Struct, frozen=True, kw_only=True):
    """A function as a model sees it. Call it as `fn(**kwargs)`, or `fn(ctx, **kwargs)` if it `takes_ctx`."""

    fn: Callable[..., Any]
    name: str
    description: str
    parameters: Json
    takes_ctx: bool
    idempotent: bool
    timeout: float | None
    max_output: int | None
    polls: bool
    _parameters: Parameters
    _approval: Callable[[Mapping[str, Any]], object]

    @classmethod
    def of(cls, fn: Callable[..., Any]) -> Self:
        """Raises `SignatureError`, with every reason, if `fn` cannot be a tool."""
        _check_returns_once(fn)
        if isinstance(innermost(fn), type) or (found := signature(fn)) is None:
            raise SignatureError(f"{_name_of(fn)} cannot be a tool: wrap it in a function with typed parameters")
        options = _options_of(fn)
        name = _name_of(fn) if options.name is None else options.name
        errors = _option_errors(options, name)

        docstring = _docstring_of(fn)
        if not docstring and options.description is None:
            errors.append("it has no docstring, which is what tells the model when to use it")
        description, notes = split_docstring(docstring)

        declared = list(found.parameters.values())
        takes_ctx = bool(declared) and declared[0].name == "ctx" and declared[0].kind in _BY_POSITION
        declared = declared[takes_ctx:]
        parameters = Parameters(fn, declared, notes, options.parameters, errors)
        approval = _approval(options.needs_approval, parameters, errors)
        if errors:
            raise SignatureError(f"{_name_of(fn)} cannot be a tool: {'; '.join(errors)}")

        return cls(
            fn=fn,
            name=name,
            description=options.description or description or docstring,
            parameters=parameters.schema,
            takes_ctx=takes_ctx,
            idempotent=options.idempotent,
            timeout=options.timeout,
            max_output=options.max_output,
            polls=options.polls,
            _parameters=parameters,
            _approval=approval,
        )

    def bind(self, arguments: str) -> dict[str, Any]:
        """Decode a model's JSON object into keyword arguments. A `ShapeError` tells the model what to correct."""
        # Models send nothing, or null, for a tool that they call with no arguments.
        if arguments.strip() in ("", "null"):
            arguments = "{}"
        try:
            return self._parameters.bind(arguments)
        except ShapeError as error:
            raise ShapeError(f"wrong arguments for {self.name}: {error}") from None

    def with_defaults(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The value of each parameter that the model is offered, by the name that the model knows."""
        return self._parameters.values(kwargs)

    def needs_approval(self, kwargs: Mapping[str, Any]) -> bool:
        """Whether a call with these arguments must wait for approval. This may run the user's code."""
        return bool(self._approval(kwargs))


def _check_returns_once(fn: Any) -> None:
    if not callable(fn):
        what = "a module" if isinstance(fn, types.ModuleType) else f"a value of type {type(fn).__name__}"
        raise SignatureError(f"expected a function, not {what}")
    for layer in layers(fn, decorators=False):
        if inspect.isgeneratorfunction(layer) or inspect.isasyncgenfunction(layer):
            raise SignatureError(f"{_name_of(fn)} is a generator; it must return its result, not yield it")


def _name_of(fn: Any) -> str:
    """The name of the outermost layer that has one. A partial has none, unless the user gave it one."""
    named = (each for each in layers(fn) if not isinstance(each, functools.partial) or "__name__" in vars(each))
    layer = next(named, fn)
    return str(getattr(layer, "__name__", type(layer).__name__))


def _docstring_of(fn: Any) -> str:
    for layer in layers(fn):
        if isinstance(layer, functools.partial):
            text = vars(layer).get("__doc__")
        else:
            text = inspect.getdoc(layer) if isinstance(layer, types.MethodType) else layer.__doc__
        if isinstance(text, str) and text.strip():
            return text
    return ""


def _option_errors(options: _Options, name: object) -> list[str]:
    errors = []
    if not isinstance(name, str) or not NAME.fullmatch(name):
        errors.append(f"its name, {name!r}, must be {NAME_RULE}; set one with @tool(name=...)")
    errors += [
        f"{key} must be True or False" for key in ("idempotent", "polls") if type(getattr(options, key)) is not bool
    ]
    if (text := options.description) is not None and not (isinstance(text, str) and text.strip()):
        errors.append(f"description must be text that is not blank, not {text!r:.80}")
    if (most := options.max_output) is not None and not (type(most) is int and most > 0):
        errors.append(f"max_output must be a number of characters above 0, not {most!r}")
    timeout = options.timeout
    if timeout is not None and not (type(timeout) in (int, float) and 0 < timeout < math.inf):
        errors.append(f"timeout must be a number of seconds above 0, not {timeout!r}")
    return errors


def _approval(rule: Any, parameters: Parameters, errors: list[str]) -> Callable[[Mapping[str, Any]], object]:
    """Turn `needs_approval` into a function of a call's keyword arguments."""
    if isinstance(rule, bool):
        return lambda _: rule
    if not callable(rule) or is_async(rule) or (found := signature(rule)) is None:
        errors.append("needs_approval must be True, False or a plain function of the arguments")
        return bool
    names, defaults = list(parameters.defaults), parameters.defaults
    wanted = list(found.parameters.values())
    if len(wanted) == 1 and wanted[0].kind in _BY_POSITION and wanted[0].name not in (*names, "ctx"):
        return lambda kwargs: rule({**defaults, **kwargs})
    if not (takes_all := any(each.kind is each.VAR_KEYWORD for each in wanted)):
        names = [each.name for each in wanted if each.name in names]
    try:
        found.bind(**dict.fromkeys(names))
    except TypeError:
        errors.append(
            f"needs_approval takes ({', '.join(found.parameters)}), which does not match the tool's arguments "
            f"({', '.join(defaults)})"
        )
    return lambda kwargs: rule(**{k: v for k, v in {**defaults, **kwargs}.items() if takes_all or k in names})
