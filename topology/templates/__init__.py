"""Templates and expressions. Each is compiled once, and Jinja is imported only for one that needs it."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..rules import VARIABLES

if TYPE_CHECKING:
    from .sandbox import Program

_PLAIN = frozenset({list, str, int, float, bool, type(None)})


def render(source: str, variables: Mapping[str, Any]) -> str:
    """Fill in a template. Values that are not text appear as JSON. Raises `TemplateError`."""
    return source if _is_text(source) else _compile(source, False).render(variables)


def evaluate(source: str, variables: Mapping[str, Any]) -> Any:
    """The value of an expression, as plain data. Raises `TemplateError`."""
    if source in VARIABLES and source in variables and type(value := variables[source]) in _PLAIN:
        return value
    return _compile(source, True).evaluate(variables)


@functools.lru_cache(4096)
def names(source: str, *, expression: bool) -> frozenset[str]:
    """The variables that a template or an expression uses. Raises `TemplateError` if it does not compile."""
    if expression and source in VARIABLES:
        return frozenset({source})
    if not expression and _is_text(source):
        return frozenset()
    return frozenset(_compile(source, expression).names)


def line_of(name: str, source: str, *, expression: bool) -> int:
    """The line of `source` on which the variable `name` is first used."""
    return 1 if source == name else _compile(source, expression).names[name]


def _is_text(source: str) -> bool:
    return "{{" not in source and "{%" not in source


@functools.lru_cache(4096)
def _compile(source: str, expression: bool) -> "Program":
    from .sandbox import Program

    return Program(source, expression=expression)
