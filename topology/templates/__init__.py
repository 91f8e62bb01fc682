"""Templates, expressions and the functions that stand in for them. Jinja is imported only for one that needs it."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from ..rules import VARIABLES
from .pure import PureFunction

if TYPE_CHECKING:
    from .sandbox import Program

Source: TypeAlias = str | Callable[..., Any]


def render(source: Source, variables: Mapping[str, Any]) -> str:
    """Fill in a template. Values that are not text appear as JSON. Raises `TemplateError`."""
    return source if isinstance(source, str) and _is_text(source) else _program(source, False).render(variables)


def evaluate(source: Source, variables: Mapping[str, Any]) -> Any:
    """The value of an expression, which may hold views. Raises `TemplateError`."""
    if isinstance(source, str) and source in variables and source != "state":
        return variables[source]
    return _program(source, True).evaluate(variables)


def names(source: Source, *, expression: bool) -> Collection[str]:
    """The variables that a template or an expression uses. Raises `TemplateError` if it does not compile."""
    if isinstance(source, str) and (source in VARIABLES if expression else _is_text(source)):
        return {source} if expression else set()
    return _program(source, expression).names.keys()


def line_of(name: str, source: Source, *, expression: bool) -> int:
    """The line of `source` on which the variable `name` is first used."""
    return 1 if source == name else _program(source, expression).names[name]


def describe(source: Source) -> str:
    """An expression as it was typed, or a function as `name(variables)`."""
    return source if isinstance(source, str) else str(_program(source, True))


def _is_text(source: str) -> bool:
    return "{{" not in source and "{%" not in source


def _program(source: Source, expression: bool) -> "Program | PureFunction":
    return _compile(source, expression) if isinstance(source, str) else PureFunction.of(source)


@functools.lru_cache(4096)
def _compile(source: str, expression: bool) -> "Program":
    from .sandbox import Program

    return Program(source, expression=expression)
