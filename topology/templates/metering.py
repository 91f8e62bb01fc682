"""Makes a template count its work. Jinja has hooks for operators and calls, and the rest is added to its tree here."""

import functools
from collections.abc import Callable
from typing import Any

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from ..views import ordinary
from . import budget, costs

_ITERATION_STEPS = 4
_SPEND, _BUILT, _COMPARE, CONCAT = "(spend)", "(built)", "(compare)", "(concat)"


def _spend(value: Any, steps: int) -> Any:
    budget.spend(steps)
    return value


HIDDEN_FILTERS: dict[str, Callable[..., Any]] = {_SPEND: _spend, _BUILT: budget.built, _COMPARE: costs.compare}
"""No template can spell their names."""


def instrument(tree: nodes.Template) -> None:
    _Instrumenter().visit(tree)


def filter_of(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    if name in costs.CONSTANT_TIME:
        return function
    position = int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        args = tuple(map(ordinary, args))
        costs.spend_on_filter(name, args[position], args[position + 1 :], kwargs)
        return budget.built(function(*args, **kwargs))

    return metered


def test_of(function: Callable[..., Any]) -> Callable[..., Any]:
    """A test with a second operand may search it."""

    @functools.wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        if len(args) > 1:
            args = tuple(map(ordinary, args))
            costs.spend_on_search(args[-1])
        return function(*args, **kwargs)

    return metered


class _Instrumenter(NodeTransformer):
    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        # The weights are taken first, so that they count only what was written.
        if isinstance(node, nodes.For) and node.test:
            node.test = _filtered(node.test, _SPEND, _ITERATION_STEPS + _weight(node.test))
        if isinstance(node, nodes.For | nodes.Macro | nodes.CallBlock | nodes.Block | nodes.If):
            steps = sum(map(_weight, node.body)) + (0 if isinstance(node, nodes.If) else _ITERATION_STEPS)
            spend = _filtered(nodes.Const(None, lineno=node.lineno), _SPEND, steps)
            node.body.insert(0, nodes.ExprStmt(spend, lineno=node.lineno))
        match super().generic_visit(node):
            case nodes.Concat():
                return _filtered(nodes.List(node.nodes, lineno=node.lineno), CONCAT)  # type: ignore[attr-defined]
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") | nodes.Getitem(arg=nodes.Slice()) as made:
                return _filtered(made, _BUILT)
            case nodes.Compare(expr=left, ops=[only]) if not isinstance(only.expr, nodes.Const):
                return _filtered(left, _COMPARE, only.op, only.expr)
        return node


def _weight(node: nodes.Node) -> int:
    """How many nodes run when this one does, without the bodies that count themselves."""
    return 1 + sum(map(_weight, node.iter_child_nodes(("body",) if isinstance(node, nodes.For | nodes.If) else None)))


def _filtered(value: nodes.Node, name: str, *arguments: object) -> nodes.Filter:
    given = [each if isinstance(each, nodes.Node) else nodes.Const(each, lineno=value.lineno) for each in arguments]
    return nodes.Filter(value, name, given, [], None, None, lineno=value.lineno)
