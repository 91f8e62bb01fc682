"""What all runs of a system share (model clients, MCP connections, remote agents), and their binding to agents."""

import dataclasses
import itertools
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from types import MappingProxyType
from typing import TYPE_CHECKING, TypeAlias

from msgspec.structs import replace

from ..actors.agents.activation import Binding, BoundModel
from ..actors.errors import Refused, SystemClosed
from ..actors.kernel.actor import Ref, Service, Stop
from ..actors.kernel.dispatcher import Kernel
from ..actors.kernel.future import Future
from ..actors.kernel.tasks import TaskSet
from ..actors.message import Frozen
from ..actors.ports.model import Model
from ..actors.ports.remote import CancelTask, Remote
from ..actors.ports.tool import Tool
from ..actors.services.limiter import Quota
from ..topology.load.nodes import Node, Report
from ..topology.load.reader import Reader
from ..topology.specs import LLM, ModelSpec, NoPrice, Price
from ..topology.topology import Topology
from ..topology.values import encode
from ..topology.wording import is_typo
from .a2a.client.directory import Directory
from .models.providers import Endpoint, connect, endpoint, parse_model
from .models.quirks import PROVIDERS
from .models.scripted import ScriptedModel
from .reuse.models import identity_of
from .tools.function import FunctionTool
from .tools.mcp.hub import Hub
from .tools.mcp.source import sources_of

if TYPE_CHECKING:
    from .models.client import HttpModel

ModelChoice: TypeAlias = Model | ModelSpec | str
"""A model object, a spec, or `provider/name`. An object or a name keeps the limits that the topology gave."""

_PLAIN = ModelSpec(provider="openai", name="")
_serials = itertools.count()
_buckets: dict[int, int] = {}


def redirect(spec: ModelSpec | None, model: str, base_url: str | None = None) -> ModelSpec:
    """Another model under the same limits. What belongs to the old provider or model does not carry over."""
    new = parse_model(model, base_url)
    if spec is None:
        return new
    if spec.provider != new.provider:
        spec = replace(spec, base_url=None, api_key_env=None, headers=None, protocol=None, cache=None)
    price = spec.price if spec.name == new.name else None
    return replace(spec, provider=new.provider, name=new.name, base_url=base_url or spec.base_url, price=price)


def fallback_chain(name: str, fallbacks: Callable[[str], Sequence[str]]) -> list[str]:
    """A model, then its fallbacks in order, then theirs. Each comes once, so two may fall back on each other."""
    chain = [name]
    for each in chain:
        chain += [fallback for fallback in dict.fromkeys(fallbacks(each)) if fallback not in chain]
    return chain


class _Clients(Service):
    """Cancels remote tasks in the background, and closes the HTTP clients once those requests have ended."""

    def __init__(self, kernel: Kernel, parent: Ref, remotes: Directory, close: Callable[[], Awaitable[None]]) -> None:
        super().__init__(kernel, parent)
        self._remotes = remotes
        self._close = close
        self._tasks = TaskSet(SystemClosed, lambda: None)

    def on_receive(self, message: Frozen) -> None:
        match message:
            case CancelTask():
                self._tasks.start(self, self._remotes.cancel(message), Future())
            case Stop():
                self._closing = self.start_task(self._shut_down())

    async def _shut_down(self) -> None:
        with suppress(Exception):
            await self._tasks.join(None)
            await self._close()
        self.stop()


class Resources:
    """Keeps one client for each endpoint, so that all of a system's runs share its connections and its limits."""

    def __init__(self, kernel: Kernel, parent: Ref, choices: Mapping[str, ModelChoice]) -> None:
        self._choices = choices
        self._hub = Hub.start(kernel, parent)
        self._remotes = Directory()
        self.clients: Ref = _Clients.start(kernel, parent, self._remotes, self._close)
        self._clients: dict[Endpoint, HttpModel] = {}
        self._limited: dict[Endpoint, HttpModel] = {}
        """For the limiter, one client stands for all that differ only in their timeout or protocol."""

    def bind(
        self, topology: Topology, given: Mapping[str, ModelChoice], only: Iterable[str] | None = None
    ) -> MappingProxyType[str, Binding]:
        names = topology.agents if only is None else only
        agents = {name: spec for name in names if isinstance(spec := topology.agents[name], LLM)}
        choices = {**self._choices, **given}
        chains = {
            name: fallback_chain(name, lambda name: _fallbacks(name, topology.models.get(name), choices))
            for name in dict.fromkeys(agent.model for agent in agents.values())
        }
        used = [name for chain in chains.values() for name in chain]
        known = {"default", *topology.models, *used}
        if unknown := [name for name in given if name not in known]:
            raise Refused(f"the topology has no model {unknown[0]!r} to replace; it has {', '.join(sorted(known))}")
        for stray in (name for name in self._choices if name not in known):
            _refuse_typo(stray, (name for name in used if name not in choices))
        bindings, labels = {}, _labels({name: choices[name] for name in used if name in choices})
        for name, agent in agents.items():
            models = tuple(self._bind_model(topology, name, each, choices, labels) for each in chains[agent.model])
            tools: dict[str, Tool] = {each.name: FunctionTool(each) for each in topology.tools.get(name, ())}
            bindings[name] = Binding(models, MappingProxyType(tools), sources_of(agent, topology, self._hub))
        return MappingProxyType(bindings)

    def remotes(self, topology: Topology) -> MappingProxyType[str, Remote]:
        return self._remotes.of(topology)

    async def _close(self) -> None:
        await self._remotes.close()
        for client in list(self._clients.values()):
            await client.close()

    def _bind_model(
        self, topology: Topology, agent: str, name: str, choices: Mapping[str, ModelChoice], labels: Mapping[int, str]
    ) -> BoundModel:
        model, limited, label, spec = self._resolve(agent, name, topology.models.get(name), choices)
        label, params = labels.get(id(model), label), getattr(topology.agents[agent], "params", None)
        if topology.limits.max_cost is not None and spec.price is None and model in self._clients.values():
            raise Refused(f"`max_cost` cannot be enforced: the model {name!r} ({label}) has no `price`")
        params_json = encode({**(spec.params or {}), **(params or {})}, f"the params of {agent}")
        address = next((address for address, client in list(self._clients.items()) if client is model), None)
        return BoundModel(
            label=label,
            model=model,
            quota=Quota(_bucket(limited), spec.max_concurrency, spec.max_retries, spec.rpm, spec.tpm),
            price=spec.price or (Price() if isinstance(model, ScriptedModel) else NoPrice()),
            params_json=params_json,
            cache=bool(spec.cache),
            identity=identity_of(address or model, agent, params_json),
        )

    def _resolve(
        self, agent: str, name: str, declared: ModelSpec | None, choices: Mapping[str, ModelChoice]
    ) -> tuple[Model, Model, str, ModelSpec]:
        """The model, the one whose limits it counts against, its label for the log, and its terms."""
        choice = choices.get(name, declared)
        if choice is None:
            raise Refused(
                f"the agent {agent!r} needs the model {name!r}: declare it under `models`, "
                "or give one with --model or models="
            )
        if isinstance(choice, str):
            choice = redirect(declared, choice)
        if isinstance(choice, ModelSpec):
            address = endpoint(choice)
            # Threads may race here. `setdefault` lets one client win, and the others have opened nothing yet.
            client = self._clients.get(address) or self._clients.setdefault(address, connect(address))
            limited = self._limited.setdefault(
                dataclasses.replace(address, timeout=0, protocol=None, routed=None), client
            )
            if choice.cache is None and address.official:
                choice = replace(choice, cache=PROVIDERS[choice.provider].own_cache)
            return client, limited, f"{choice.provider}/{choice.name}", choice
        if isinstance(choice, type):
            raise Refused(f"the model {name!r} is the class {choice.__name__}; give an instance of it")
        if not isinstance(choice, Model):
            raise Refused(f"the model {name!r} is a {type(choice).__name__}, which has no `respond` method")
        return choice, choice, type(choice).__name__, declared or _PLAIN


def _fallbacks(name: str, declared: ModelSpec | None, choices: Mapping[str, ModelChoice]) -> Sequence[str]:
    choice = choices.get(name)
    names = (choice if isinstance(choice, ModelSpec) else declared or _PLAIN).fallback
    # A test that scripts a model must need no key for its fallback, and never call a provider.
    return [each for each in names if each in choices] if isinstance(choice, ScriptedModel) else names


def _labels(choices: Mapping[str, ModelChoice]) -> dict[int, str]:
    """By id, for each model object after the first of its class. Reasoning goes back by label, so no two share one."""
    firsts: dict[type, object] = {}
    labels: dict[int, str] = {}
    for name, choice in choices.items():
        if firsts.setdefault(type(choice), choice) is not choice:
            labels.setdefault(id(choice), f"{type(choice).__name__}:{name}")
    return labels


def _refuse_typo(given: str, unreplaced: Iterable[str]) -> None:
    """A system's model may be for another topology. But after a typo, a test would call the declared provider."""
    for name in dict.fromkeys(unreplaced):
        if is_typo(given, name):
            raise Refused(
                f"the system replaces the model {given!r}, which the topology does not have; did you mean {name!r}? "
                f"If they are two models, give {name!r} in models= too"
            )


def _bucket(model: Model) -> int:
    """The limiter's key for a model object. Its `id` will not do: a later object may get it, and inherit its waits."""
    if id(model) not in _buckets:
        with suppress(TypeError):  # A class with `__slots__` may allow no weak reference.
            weakref.finalize(model, _buckets.pop, id(model), None)
    return _buckets.setdefault(id(model), next(_serials))


def checked_models(choices: Mapping[str, ModelChoice] | None) -> dict[str, ModelChoice]:
    if not isinstance(choices := {} if choices is None else choices, Mapping):
        raise Refused(f"models must be a mapping by name, such as {{'default': model}}, not {choices!r:.80}")
    if wrong := [name for name in choices if not isinstance(name, str)]:
        raise Refused(f"a model's name is text, such as 'default', not {wrong[0]!r:.80}")
    return {name: _read(name, each) if isinstance(each, ModelSpec) else each for name, each in choices.items()}


def _read(name: str, spec: ModelSpec) -> ModelSpec:
    """The frozen copy that a topology would keep. An unchecked spec could hang a run, as with `max_concurrency=0`."""
    report = Report()
    # The address is checked when it is resolved, which takes more forms than a file does.
    copy: ModelSpec = Reader(report, None).read(Node(replace(spec, base_url=None)), ModelSpec, ("models", name))
    report.raise_if_any()
    return replace(copy, base_url=spec.base_url)
