"""What is behind a callable: the layers of partials, methods and decorators, and the annotations at the bottom."""

import contextlib
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any

_MOST_LAYERS = 50


def layers(fn: Any, *, decorators: bool = True) -> Iterator[Any]:
    """`fn`, then each callable that it passes the call on to."""
    for _ in range(_MOST_LAYERS):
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
    """Evaluate one annotation of `fn`, so that another that cannot be evaluated does no harm. It may raise anything."""
    function = innermost(fn)
    enclosed = {}
    if isinstance(function, types.FunctionType):
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                enclosed[name] = cell.cell_contents
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    return typing.get_type_hints(holder, getattr(function, "__globals__", {}), enclosed, include_extras=True)["value"]
