"""Pickles all that placed agents can reach. It runs on the caller's thread, so that `start` itself can refuse."""

import dataclasses
import dis
import io
import pickle
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from ray.cloudpickle.cloudpickle import Pickler

from ....actors.agents.activation import RunConfig
from ....actors.errors import Refused
from ....topology.functions.tool_names import McpReference
from ....topology.load.imports import meaning_of
from ....topology.specs import A2A, LLM, Agent, Entity, Function, Graph, Loop, Map, Router
from ....topology.topology import Topology
from ..bundle import RunBundle, driver_only
from ..sources import Sources

MAX_RECIPES = 256


class Packer:
    def __init__(self) -> None:
        self._sources = Sources()
        self._recipes: deque[tuple[object, tuple[bytes, frozenset[str]]]] = deque(maxlen=MAX_RECIPES)
        """Not a dict, since a recipe's arguments need not be hashable."""

    def pack(self, config: RunConfig, placed: list[str]) -> bytes:
        """A pickled `RunBundle`. Equal configs give equal bytes, so a worker is sent those only once."""
        topology, reachable = config.topology, _reachable(config.topology, placed)
        for name in reachable:
            if isinstance(spec := topology.agents[name], Map) and spec.streams:
                raise Refused(
                    f"the map {name!r} has a `source` or a `sink`, so it cannot run on a worker; "
                    f"give `placement: ray` only to its agent {spec.agent!r}, or to what that runs"
                )
        models = {
            name: tuple(replace(each, model=None) for each in binding.models)
            for name, binding in config.bindings.items()
            if name in reachable
        }
        hooks = config.hooks if models else ()
        recipe = config.deps and (config.deps.factory, config.deps.args)
        try:
            outline = _outline(topology, reachable)
            code, modules = _dumps((outline, hooks, models))
            if readers := self._readers(topology, reachable, modules):
                code, modules = _dumps((outline | {"agents": outline["agents"] | readers}, hooks, models))
            deps, deps_modules = self._dump_once(recipe) if recipe else (None, ())
            sources = self._sources.needed_by(modules.union(deps_modules))
        except Exception as error:
            parts = [
                *((f"the agent {name!r}", topology.agents[name]) for name in reachable),
                *((f"the key of the entity {name!r}", spec.key) for name, spec in topology.entities.items()),
                *((f"the reducer of the state key {key!r}", spec) for key, spec in topology.state.items()),
                *((f"the hook {type(hook).__name__}", hook) for hook in hooks),
                ("the factory of deps", recipe),
            ]
            raise _refusal(parts, placed[0], error) from None
        return pickle.dumps(RunBundle(sources, code, deps, pickle.dumps(config.secrets)))

    def _readers(self, topology: Topology, reachable: dict[str, None], modules: frozenset[str]) -> dict[str, Agent]:
        """Stubs that keep the annotation of each function on the driver that a worker may write a value for.

        One whose types would need more code to be sent is left out, since a worker can make no instance of those.
        """
        stubs: dict[str, Agent] = {}
        for name in topology.readers.reached_by(reachable):
            if name not in reachable and isinstance(spec := topology.agents[name], Function):
                with suppress(Exception):
                    stub = _stub_taking(topology.inputs[name].annotation)
                    if self._sources.needed_by(modules | _dumps(stub)[1]) == self._sources.needed_by(modules):
                        stubs[name] = replace(spec, run=stub)
        return stubs

    def _dump_once(self, recipe: object) -> tuple[bytes, frozenset[str]]:
        """Workers identify a recipe by its bytes. Pickled again, a script's factory would change with its globals."""
        for known, dumped in tuple(self._recipes):
            with suppress(Exception):  # Comparing can raise, as it does for arrays.
                if known == recipe:
                    return dumped
        dumped = _dumps(recipe)
        self._recipes.append((recipe, dumped))
        return dumped


def _refusal(parts: list[tuple[str, Any]], placed: str, error: Exception) -> Refused:
    """Pickle the parts one by one, to name the one at fault."""
    culprit = "its code"
    for name, value in parts:
        try:
            _dumps(value)
        except Exception as own:
            culprit, error = name, own
            break
    return Refused(f"the agent {placed!r} has `placement: ray`, but {culprit} cannot travel to a worker: {error}")


def _reachable(topology: Topology, placed: list[str]) -> dict[str, None]:
    found, names = dict[str, None](), list(placed)
    for name in names:
        if name not in found:
            found[name] = None
            spec = topology.agents[name]
            names += [*spec.children, *getattr(spec, "calls", ()), *getattr(spec, "hands_off_to", ())]
    return found


def _outline(topology: Topology, reachable: dict[str, None]) -> dict[str, Any]:
    """The arguments of a topology of the same shape, without the code and the secrets that stay on the driver."""
    tools = [tool for name in reachable for tool in getattr(topology.agents[name], "tools", ())]
    servers = {reference.server for reference in map(McpReference.parse, tools) if reference}
    addressed = {e for name in reachable for key in ("asks", "tells") for e in getattr(topology.agents[name], key, ())}
    agents = {
        name: spec if name in reachable else _without_code(spec, keeps_key=name in addressed)
        for name, spec in topology.agents.items()
    }
    return {
        "name": topology.name,
        "root": topology.root,
        "agents": agents,
        "models": {
            name: replace(spec, base_url=None, api_key_env=None, headers=None) for name, spec in topology.models.items()
        },
        "mcp": {name: spec for name, spec in topology.mcp.items() if name in servers},
        "state": topology.state,
        "limits": topology.limits,
    }


def _without_code(spec: Agent, *, keeps_key: bool) -> Agent:
    """A template or an expression may be code too. A worker computes the key of an entity that its agents address."""
    spec = replace(spec, result=None)
    match spec:
        case Function():
            return replace(spec, run=driver_only)
        case LLM():
            return replace(spec, tools=(), output=None, instruction=None, prompt=None)
        case A2A():
            return Function(run=driver_only, save_as=spec.save_as)
        case Map():
            return replace(spec, over="input", source=None, sink=None, isolate=False, task=None)
        case Loop():
            return replace(spec, until="true")
        case Router():
            return replace(spec, routes=[replace(route, when="true") for route in spec.routes])
        case Graph():
            return replace(spec, edges=[replace(edge, when=None) for edge in spec.links])
        case Entity() if spec.key and not keeps_key:
            return replace(spec, key="task")
    return spec


def _stub_taking(annotation: Any) -> Any:
    def run(ctx: object, input: object) -> None:
        driver_only(ctx, input)

    run.__annotations__ = {"input": annotation}
    return run


def _dumps(value: object) -> tuple[bytes, frozenset[str]]:
    """The pickle, and the modules that it refers to."""
    file, modules = io.BytesIO(), set[str]()
    _Pickler(file, modules).dump(value)  # type: ignore[no-untyped-call]
    return file.getvalue(), frozenset(modules)


class _Pickler(Pickler):
    def __init__(self, file: io.BytesIO, modules: set[str]) -> None:
        super().__init__(file)  # type: ignore[no-untyped-call]
        self._modules = modules

    def reducer_override(self, obj: Any) -> Any:
        if obj is dataclasses.MISSING:  # A copy of it would be taken for a real default value.
            return getattr, (dataclasses, "MISSING")
        module = obj.__name__ if isinstance(obj, ModuleType) else getattr(obj, "__module__", None)
        if isinstance(module, str):
            self._modules.add(module)
            if isinstance(obj, FunctionType):
                self._modules.update(meaning_of(name, module) for name in _imported_by(obj.__code__))
            elif isinstance(obj, type) and issubclass(obj, Struct) and not _is_importable(obj):
                raise TypeError(f"the Struct {obj.__name__} must be defined at the top level of a module, not a script")
        reduced = super().reducer_override(obj)  # type: ignore[no-untyped-call]
        match reduced:
            case (_, _, (dict(attributes), _), *_) if isinstance(obj, type):
                attributes.pop("__msgspec_cache__", None)  # msgspec leaves this on classes, and it does not pickle.
        return reduced


def _is_importable(cls: type) -> bool:
    return cls.__module__ != "__main__" and cls.__module__ in sys.modules and "<locals>" not in cls.__qualname__


def _imported_by(code: CodeType) -> Iterator[str]:
    """A script's source is not sent, so the imports inside its functions are found here."""
    module = ""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            yield (module := instruction.argval)
        elif instruction.opname == "IMPORT_FROM":
            yield f"{module}.{instruction.argval}"
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _imported_by(constant)
