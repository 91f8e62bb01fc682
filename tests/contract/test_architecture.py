"""The rules of docs/architecture.md that a program can check. `make lint` checks the direction of imports."""

import ast
import graphlib
import importlib
import pkgutil
import types
import typing
from collections.abc import Callable
from pathlib import Path

import grimp
import msgspec
import pykka
import pytest

import tellask
from tellask.actors.log.cells import Unreduced
from tellask.actors.log.events import Logged
from tellask.actors.message import Foreign, Frozen
from tellask.topology.persistent import PersistentMap
from tellask.topology.specs import KINDS
from tellask.topology.views import SharedJson

VALUES = (str, int, float, bool, bytes, type(None), msgspec.Raw, pykka.ActorRef, ..., SharedJson, Unreduced)
"""The last two keep a read-only view once they have been read, which changes nothing that a reader can see."""
CONTAINERS = (tuple, types.MappingProxyType, PersistentMap, types.UnionType, typing.Union)
HANDED_OVER = {"Handle.config", "StartStep.code", "StartCall.context", "GetDeps.recipe", "AddHost.host", "Slept.config"}
"""The user's own objects, on their way to the actor or the task that they start. The manual names each."""


def is_value(annotation):
    """A `Frozen` counts here, since the test checks the fields of each of them."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal or (origin or annotation) in VALUES:
        return True
    if origin is typing.Annotated:
        return is_value(arguments[0])
    if origin in CONTAINERS:
        return all(map(is_value, arguments))
    return isinstance(annotation, type) and issubclass(annotation, Frozen)


def subclasses(kind):
    return {each for direct in kind.__subclasses__() for each in (direct, *subclasses(direct))}


def message_types():
    for module in pkgutil.walk_packages(tellask.__path__, "tellask."):
        if module.name.split(".")[1] in ("actors", "runtime"):
            try:
                importlib.import_module(module.name)
            except ModuleNotFoundError as error:
                if error.name != "ray":  # `make test` does not install it. CI does.
                    raise
    return {kind for kind in subclasses(Frozen) if kind.__module__.startswith("tellask.")}


def test_every_message_and_event_is_a_value():
    kinds = message_types()
    assert kinds >= {*typing.get_args(Logged), tellask.Result, tellask.Request}
    assert {kind.__module__.split(".")[2] for kind in kinds} >= {"session", "services", "cluster", "tools"}
    assert all(kind.__struct_config__.frozen for kind in kinds)
    fields = {(kind, name) for kind in kinds for name in kind.__struct_fields__}
    mutable = {f"{k.__name__}.{name}" for k, name in fields if not is_value(typing.get_type_hints(k)[name])}
    assert mutable == HANDED_OVER


@pytest.mark.parametrize(
    "annotation",
    [
        list[int],
        tuple[dict[str, int], ...],
        typing.Any,
        set[str] | None,
        tuple,
        Foreign,
        tellask.Future[int],
        tuple[Callable[[], None] | None, ...],
        msgspec.defstruct("NotAMessage", [("field", list)], frozen=True),
    ],
)
def test_the_check_of_messages_finds_what_is_no_value(annotation):
    assert not is_value(annotation)


def test_no_modules_import_each_other():
    """Imports inside functions and under `TYPE_CHECKING` count too."""
    graph = grimp.build_graph("tellask", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "tellask.actors.kernel.actor" in imports["tellask.actors.session.actor"]
    assert set(graphlib.TopologicalSorter(imports).static_order()) == graph.modules


@pytest.mark.parametrize("package", ["log", "session"])
def test_the_fold_and_the_session_name_no_kind_of_agent(package):
    names = {*KINDS, *(spec.__name__ for spec in KINDS.values())}
    files = list((Path(tellask.actors.__file__).parent / package).glob("*.py"))
    assert len(files) > 10
    for file in files:
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Constant):
                assert node.value not in names, f"{file.name}:{node.lineno}"
            elif isinstance(node, ast.ImportFrom) and node.level:
                assert not names & {alias.name for alias in node.names}, f"{file.name}:{node.lineno}"
