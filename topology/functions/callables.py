"""Looks through partials, bound methods and decorators to find the underlying function and its annotations."""

import contextlib
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any

_MAX_LAYERS = 50


def layers(fn: Any, *, decorators: bool = True) -> Iterator[Any]:
    """Yield `fn`, then the callable that `fn` wraps, and so on down to the underlying function."""
    for _ in range(_MAX_LAYERS):
        yield fn
        if isinstance(fn, functools.partial):
            fn = fn.func
        elif isinstance(fn, types.MethodType):
            fn = fn.__func__
        elif decorators and hasattr(fn, "__wrapped__"):
            fn = fn.__wrapped__
        elif callable(fn) and isinstance(call := type(fn).__call__, types.FunctionType):
            fn = call
        else:
            return


def innermost(fn: Any) -> Any:
    """The function whose annotations describe `fn`."""
    if type(fn) is types.FunctionType and not hasattr(fn, "__wrapped__"):
        return fn
    *_, last = layers(fn)
    return last


def bound_keywords(fn: Any) -> set[str]:
    """The names of the keyword arguments that partials have bound."""
    return {key for each in layers(fn) if isinstance(each, functools.partial) for key in each.keywords}


def signature(fn: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature | None:
    """The signature, with no annotation evaluated, or None for a builtin that does not give one."""
    try:
        if sys.version_info >= (3, 14):
            from annotationlib import Format

            return inspect.signature(fn, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF)
        return inspect.signature(fn, follow_wrapped=follow_wrapped)
    except (TypeError, ValueError):
        return None


def resolve_annotation(annotation: Any, fn: Any) -> Any:
    """Evaluate one annotation of `fn` alone, so that its other, broken ones do not matter. May raise any error."""
    function = innermost(fn)
    enclosed = {}
    if isinstance(function, types.FunctionType):
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The closure's variable is not assigned yet.
                enclosed[name] = cell.cell_contents
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    return typing.get_type_hints(holder, getattr(function, "__globals__", {}), enclosed, include_extras=True)["value"]
