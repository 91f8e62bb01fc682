"""Packs what placed agents can reach, on the caller's thread, so that what cannot travel is refused at once."""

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
from ....topology.specs import A2A, LLM, Agent, Function
from ....topology.topology import Topology
from ..bundle import RunBundle, elsewhere, relayed
from ..sources import Sources

MAX_RECIPES = 256


class Packer:
    def __init__(self) -> None:
        self._sources = Sources()
        self._recipes: deque[tuple[object, bytes, set[str]]] = deque(maxlen=MAX_RECIPES)
        """Not a dict, since a recipe's arguments need not be hashable."""

    def pack(self, config: RunConfig, placed: list[str]) -> bytes:
        """A pickled `RunBundle`. Equal launches give equal bytes, so a worker is sent those once."""
        topology, reached = config.topology, _reached(config.topology, placed)
        bindings = {name: binding for name, binding in config.bindings.items() if name in reached}
        hooks = config.hooks if bindings else ()
        recipe = config.deps and (config.deps.factory, config.deps.args)
        modules: set[str] = set()
        try:
            code = _dumps((_outline(topology, reached), hooks), modules)
            deps = recipe and self._dump_once(recipe, modules)
            sources = self._sources.needed_by(modules)
        except Exception as error:
            suspects = [
                *((f"the agent {name!r}", topology.agents[name]) for name in reached),
                *((f"the reducer of the state key {key!r}", spec) for key, spec in topology.state.items()),
                *((f"the hook {type(hook).__name__}", hook) for hook in hooks),
                ("the factory of deps", recipe),
            ]
            raise _refusal(suspects, placed[0], error) from None
        models = tuple((name, relayed(name, binding)) for name, binding in bindings.items())
        return pickle.dumps(RunBundle(sources, code, deps, models))

    def _dump_once(self, recipe: object, modules: set[str]) -> bytes:
        """A worker knows a recipe by its bytes, which would change with the globals of a script's factory."""
        for known, data, needed in tuple(self._recipes):
            with suppress(Exception):  # Arrays, for one, have no plain equality.
                if known == recipe:
                    modules |= needed
                    return data
        needed = set()
        data = _dumps(recipe, needed)
        self._recipes.append((recipe, data, needed))
        modules |= needed
        return data


def _refusal(suspects: list[tuple[str, Any]], placed: str, error: Exception) -> Refused:
    culprit = "its code"
    for name, value in suspects:
        try:
            _dumps(value, set())
        except Exception as own:
            culprit, error = name, own
            break
    return Refused(f"the agent {placed!r} has `placement: ray`, but {culprit} cannot travel to a worker: {error}")


def _reached(topology: Topology, placed: list[str]) -> dict[str, None]:
    found, names = dict[str, None](), list(placed)
    for name in names:
        if name not in found:
            found[name] = None
            spec = topology.agents[name]
            names += [*spec.children, *getattr(spec, "calls", ()), *getattr(spec, "hands_off_to", ())]
    return found


def _outline(topology: Topology, reached: dict[str, None]) -> dict[str, Any]:
    """The arguments of a topology of the same shape, without the code and the secrets that stay on the driver."""
    tools = [tool for name in reached for tool in getattr(topology.agents[name], "tools", ())]
    servers = {reference.server for reference in map(McpReference.parse, tools) if reference}
    return {
        "name": topology.name,
        "root": topology.root,
        "agents": {name: spec if name in reached else _hollow(spec) for name, spec in topology.agents.items()},
        "models": {
            name: replace(spec, base_url=None, api_key_env=None, headers=None) for name, spec in topology.models.items()
        },
        "mcp": {name: spec for name, spec in topology.mcp.items() if name in servers},
        "state": topology.state,
        "limits": topology.limits,
    }


def _hollow(spec: Agent) -> Agent:
    match spec:
        case Function():
            return replace(spec, run=elsewhere)
        case LLM():
            return replace(spec, tools=(), output=None)
        case A2A():
            return Function(run=elsewhere, save_as=spec.save_as)
    return spec


def _dumps(value: object, modules: set[str]) -> bytes:
    file = io.BytesIO()
    _Pickler(file, modules).dump(value)  # type: ignore[no-untyped-call]
    return file.getvalue()


class _Pickler(Pickler):
    """Notes the modules that a pickle refers to."""

    def __init__(self, file: io.BytesIO, modules: set[str]) -> None:
        super().__init__(file)  # type: ignore[no-untyped-call]
        self._modules = modules

    def reducer_override(self, obj: Any) -> Any:
        if obj is dataclasses.MISSING:  # A copy would count as the default of each field that has none.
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
                attributes.pop("__msgspec_cache__", None)  # Left on each class that is decoded. It does not pickle.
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
