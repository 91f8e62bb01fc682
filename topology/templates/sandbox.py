"""Jinja, set up for JSON data: strict, read-only and deterministic. Values print as JSON, never as Python."""

import functools
import json
import re
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, UndefinedError, meta, nodes
from jinja2.environment import TemplateExpression
from jinja2.filters import make_attrgetter
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import missing

from ..errors import TellaskError, TemplateError
from ..rules import VARIABLES
from ..views import ITEM_SIZE, GrownDict, GrownList, ReadOnlyDict, ReadOnlyList, ordinary
from ..wording import excerpt, suggest
from . import budget, costs, metering

_CALLED = "()"
"""`_rewrite` appends this to the attribute in `x.name(...)`. Only an attribute so marked may resolve to a method."""

_JSON = frozenset({str, int, float, bool, type(None), ReadOnlyDict, ReadOnlyList})
_WRAPPED = re.compile(r"\s*\{\{((?:(?!\{\{).)*)\}\}\s*", re.DOTALL)
_TEXT_FILTERS = "capitalize center e escape indent lower replace title trim truncate upper wordcount wordwrap"
_LAZY_FILTERS = "batch items map reject rejectattr reverse select selectattr slice unique"


class Program:
    """One compiled template or expression."""

    def __init__(self, source: str, *, expression: bool) -> None:
        self._source = source
        try:
            tree = _parse_expression(source) if expression else _environment.parse(source)
            _check(tree)
            _rewrite(tree)
            metering.instrument(tree)
            tree.set_environment(_environment)
            used = meta.find_undeclared_variables(tree) - _set_in_branches(tree).difference(VARIABLES)
            self._template = _environment.from_string(tree)
        except TemplateSyntaxError as error:
            hint = "" if expression else "; to keep braces as text, put them between {% raw %} and {% endraw %}"
            raise self._error(str(error.message).rstrip("."), error.lineno, hint) from None
        except (RecursionError, MemoryError, SyntaxError, ValueError):
            raise self._error("it is too large or too deeply nested to compile", 1) from None
        self._expression = TemplateExpression(self._template, undefined_to_none=False)
        self.names: dict[str, int] = {}
        """The variables that the source uses, each with the line of its first use."""
        for node in tree.find_all((nodes.Name, nodes.NSRef)):
            if isinstance(node, nodes.Name | nodes.NSRef) and node.name in used:
                self.names.setdefault(node.name, node.lineno)

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return budget.within_limits(self._template.render, variables)
        except Exception as error:
            raise self._failure(error) from None

    def evaluate(self, variables: Mapping[str, Any]) -> Any:
        try:
            return budget.within_limits(self._evaluate, variables)
        except Exception as error:
            raise self._failure(error) from None

    def _evaluate(self, variables: Mapping[str, Any]) -> Any:
        value = self._expression(variables)
        return value if type(value) in (GrownList, GrownDict) else _plain(value)  # A condition needs only its length.

    def _failure(self, error: Exception) -> Exception:
        if isinstance(error, TellaskError):  # Reading the state failed, which is not the template's fault.
            return error
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == "<template>"]
        return self._error(str(error) or type(error).__name__, lines[-1] if lines else 1)

    def _error(self, message: str, line: int, hint: str = "") -> TemplateError:
        lines = self._source.split("\n")
        line = min(line, len(lines))
        return TemplateError(f"in {excerpt(lines[line - 1].strip(), 100)}: {message}{hint}", line)


def _parse_expression(source: str) -> nodes.Template:
    if wrapped := _WRAPPED.fullmatch(source):
        source = wrapped[1]
    try:
        parser = Parser(_environment, source, state="variable")
        value = parser.parse_expression()
        if not parser.stream.eos:
            parser.fail(f"unexpected {parser.stream.current.value!r}")
    except TemplateSyntaxError as error:
        if "{{" in source or "{%" in source:
            error = TemplateSyntaxError("an expression is written without {{ }}; join text with ~", error.lineno)
        raise error from None
    tree = nodes.Template([nodes.Assign(nodes.Name("result", "store"), value, lineno=1)], lineno=1)
    tree.set_environment(_environment)
    return tree


def _check(tree: nodes.Template) -> None:
    """Reject at compile time what is forbidden, and what Jinja would reject only while rendering."""
    for node in tree.find_all(nodes.Node):
        if isinstance(node, nodes.Include | nodes.Import | nodes.FromImport | nodes.Extends):
            raise TemplateError("a template cannot include, import or extend another", node.lineno)
        if isinstance(node, nodes.AssignBlock) and isinstance(node.target, nodes.NSRef):
            # With a block, Jinja does not check that the target is a namespace, so it could modify an input.
            raise TemplateError("a {% set %} block can set only a plain name", node.lineno)
        if isinstance(node, nodes.Filter | nodes.Test):
            what = "filter" if isinstance(node, nodes.Filter) else "test"
            known = _environment.filters if what == "filter" else _environment.tests
            if node.name not in known:
                raise TemplateError(
                    f"unknown {what} {node.name!r}{suggest(node.name, filter(str.isidentifier, known))}", node.lineno
                )


def _set_in_branches(tree: nodes.Template) -> set[str]:
    """The names that are set under an `if`. Jinja lists them as undeclared, though the caller need not pass them."""
    names = (name for branch in tree.find_all(nodes.If) for name in branch.find_all(nodes.Name))
    return {name.name for name in names if name.ctx == "store"}


def _rewrite(tree: nodes.Template) -> None:
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr):
            call.node.attr += _CALLED


class _Missing(StrictUndefined):
    __slots__ = ()

    @property
    def _undefined_message(self) -> str:
        owner, name = self._undefined_obj, self._undefined_name
        if self._undefined_hint or owner is missing:
            return super()._undefined_message
        if isinstance(owner, Mapping):
            return f"there is no key {name!r}{suggest(str(name), map(str, owner), 'keys')}"
        if isinstance(owner, list | tuple | GrownList):
            return f"a list of length {len(owner)} has no {'item' if isinstance(name, int) else 'key'} {name!r}"
        what = f"the text {excerpt(owner, 30)}" if isinstance(owner, str) else type(owner).__name__
        return f"{'null' if owner is None else what} has no key {name!r}"


class _Environment(ImmutableSandboxedEnvironment):
    """Resolves a method only where it is called, so `input.items` means the user's key, never `dict.items`."""

    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(budget.joined)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        return costs.calculate(self.binop_table[operator], operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(function, Macro | LoopContext):
            budget.spend(costs.MACRO_STEPS)
            return super().call(context, function, *args, **kwargs)
        method = getattr(function, "__wrapped__", function)  # The sandbox wraps `str.format`.
        name, owner = getattr(method, "__name__", ""), getattr(method, "__self__", None)
        budget.spend(costs.CALL_STEPS)
        if name == "get":
            return super().call(context, function, *args, **kwargs)
        args = tuple(map(ordinary, args))
        costs.spend_on_method(name, owner, args, {key: kwargs[key] for key in kwargs if not key.startswith("_")})
        return budget.built(super().call(context, function, *args, **kwargs))

    def getattr(self, obj: Any, attribute: str) -> Any:
        if not attribute.endswith(_CALLED):
            return self.getitem(obj, attribute)
        attribute = attribute.removesuffix(_CALLED)
        if isinstance(obj, Mapping) and not hasattr(dict, attribute):
            return self.undefined(f"an object has no method {attribute!r}")
        return super().getattr(obj if attribute == "get" else ordinary(obj), attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if type(obj) is ReadOnlyDict or isinstance(obj, Mapping):
            try:
                return obj[argument]
            except (KeyError, TypeError):
                return self.undefined(obj=obj, name=_defined(argument))
        value = super().getitem(obj, _defined(argument))
        if callable(value) and not isinstance(value, Undefined):
            return self.undefined(obj=obj, name=argument)
        return value

    def unsafe_undefined(self, obj: Any, attribute: str) -> Undefined:
        return self.undefined(f"{attribute!r} is not allowed: a template can only read its values")


def _defined(value: Any) -> Any:
    if isinstance(value, Undefined):
        raise UndefinedError(value._undefined_message)
    return value


def _plain(value: Any) -> Any:
    if type(value) in _JSON:
        return value
    if type(value) in (GrownList, GrownDict):
        return ordinary(value)
    if isinstance(_defined(value), Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, str):
        return "".join(value)  # Drop Jinja's Markup type, which would HTML-escape text that is added to it.
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value))
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return [_plain(item) for item in value]
    raise TypeError(f"a value of type {type(value).__name__} is not JSON")


def _to_json(value: Any, indent: int | None = None) -> str:
    text = json.dumps(_plain(value), ensure_ascii=False, indent=indent)
    budget.spend(len(text) // ITEM_SIZE)
    return text


def _to_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    # Only `x if y`, with no else, gives Jinja's own Undefined, and it is meant to print nothing.
    return "" if type(value) is Undefined else _to_json(value)


def _adapt(function: Callable[..., Any], before: Callable[[Any], Any]) -> Callable[..., Any]:
    """Wrap a filter or a test, so that its input passes through `before`."""
    position = int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def adapted(*args: Any, **kwargs: Any) -> Any:
        return function(*args[:position], before(args[position]), *args[position + 1 :], **kwargs)

    return adapted


def _join(items: Any, d: str = "", attribute: str | int | None = None) -> str:
    if attribute is not None:
        items = map(make_attrgetter(_environment, attribute), items)
    return budget.joined(map(_to_text, items), _to_text(d))


def _make_environment() -> _Environment:
    environment = _Environment(
        undefined=_Missing,
        finalize=lambda value: budget.printed(_to_text(value)),
        optimized=False,
        keep_trailing_newline=True,
        # Disable Jinja's comments: the `{#` of a shell's `${#x}` would swallow the text after it.
        comment_start_string="\0{#\0",
    )
    filters: dict[str, Any] = environment.filters
    tests: dict[str, Any] = environment.tests
    # Remove the sources of randomness: the same values must always give the same prompt.
    del filters["random"], environment.globals["lipsum"]
    environment.globals["null"] = None
    filters.update(tojson=_to_json, string=_to_text, join=_join, pprint=functools.partial(_to_json, indent=2))
    filters.update({name: metering.filter_of(name, function) for name, function in filters.items()})
    filters.update({name: _adapt(filters[name], _to_text) for name in _TEXT_FILTERS.split()})
    filters.update({name: _adapt(filters[name], _defined) for name in _LAZY_FILTERS.split()})
    filters.update(metering.HIDDEN_FILTERS | {metering.CONCAT: lambda parts: budget.joined(map(_to_text, parts))})
    tests.update({name: metering.test_of(test) for name, test in tests.items()})
    tests.update({name: _adapt(test, _defined) for name, test in tests.items() if not name.endswith("defined")})
    return environment


_environment = _make_environment()
