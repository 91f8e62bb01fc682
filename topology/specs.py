"""What a topology is made of. A file and a Python program build the same specs, under the same names."""

from collections import abc
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from msgspec import UNSET, Struct

from .rules import AgentName, Amount, Count, Expression, Filled, Form, Positive, Range, Role, Tally, Template

Join: TypeAlias = Literal["all", "settled"]
Reducer: TypeAlias = Literal["append", "sum", "merge", "last"] | abc.Callable[[Any, Any], Any]


class Spec(Struct, frozen=True, kw_only=True):
    """The base of every spec. A `Topology` checks the specs that it is given, and keeps frozen copies."""


class Price(Spec, frozen=True, kw_only=True):
    """What a million tokens cost, in any one currency."""

    input: Amount = 0
    output: Amount = 0


class ModelSpec(Spec, frozen=True, kw_only=True):
    """A model at a provider, and the limits on its use."""

    provider: Literal["openai", "anthropic", "ollama"]
    name: Filled
    base_url: Annotated[str, Form(r"(?i)https?://\S+", "a URL that starts with http:// or https://")] | None = None
    api_key_env: Annotated[str, Form(r"\w+", "the name of an environment variable, not the key itself")] | None = None
    headers: abc.Mapping[str, str] | None = None
    params: abc.Mapping[str, Any] | None = None
    price: Price | None = None
    max_concurrency: Count = 64
    max_retries: Tally = 4
    rpm: Positive | None = None
    tpm: Positive | None = None
    timeout: Positive = 600
    """How many seconds the provider may stay silent before a request counts as failed."""


class StateKey(Spec, frozen=True, kw_only=True):
    """How writes to one key of the state combine, what it starts as, and whether it outlives the run."""

    reduce: Annotated[Reducer, Role.REDUCER] | None = None
    default: Any = UNSET
    scope: Literal["session", "run"] = "session"


class Limits(Spec, frozen=True, kw_only=True):
    """What one run may spend."""

    max_tokens: Count | None = None
    max_cost: Positive | None = None
    max_seconds: Positive | None = None
    max_depth: Count = 50


class Retry(Spec, frozen=True, kw_only=True):
    """`attempts` includes the first. The wait starts at `backoff` seconds and doubles up to `max_backoff`."""

    attempts: Count = 3
    backoff: Amount = 0.5
    max_backoff: Amount = 30
    jitter: Annotated[float, Range(0, 1)] = 0.5
    """The share of each wait, from 0 to 1, that chance may take off."""


class Memory(Spec, frozen=True, kw_only=True):
    """Continue the conversation, but send only the last turns. A turn is a prompt and all that answered it."""

    last_turns: Count


class Route(Spec, frozen=True, kw_only=True):
    """Where a router goes when an expression is true."""

    when: Expression
    to: AgentName


class Agent(Spec, frozen=True, kw_only=True):
    """The keys that every kind of agent takes."""

    kind: ClassVar[str]

    description: str | None = None
    save_as: Filled | None = None
    retry: Retry | None = None
    timeout: Positive | None = None
    result: Expression | None = None

    @property
    def children(self) -> abc.Sequence[str]:
        """The agents that this one runs, in declared order."""
        return ()


class Function(Agent, frozen=True, kw_only=True):
    """Runs `run(ctx, input)`, plain or async."""

    kind: ClassVar[str] = "function"

    run: Annotated[abc.Callable[..., Any], Role.FUNCTION]
    tells: abc.Sequence[Annotated[str, Role.LISTENER]] = ()


class LLM(Agent, frozen=True, kw_only=True):
    """Asks a model, and runs the tools that it calls, until it answers."""

    kind: ClassVar[str] = "llm"

    instruction: Template | None = None
    prompt: Template | None = None
    model: Annotated[Filled, Role.MODEL] = "default"
    params: abc.Mapping[str, Any] | None = None
    tools: abc.Sequence[Annotated[abc.Callable[..., Any], Role.TOOL]] = ()
    output: Annotated[Any, Role.TYPE] = None
    max_turns: Count = 20
    max_concurrency: Count = 16
    memory: bool | Memory | None = None


class Sequence(Agent, frozen=True, kw_only=True):
    """Runs its steps in turn, each on the output of the one before."""

    kind: ClassVar[str] = "sequence"

    steps: abc.Sequence[AgentName]

    @property
    def children(self) -> abc.Sequence[str]:
        return self.steps


class Parallel(Agent, frozen=True, kw_only=True):
    """Runs its branches at once, on the same input."""

    kind: ClassVar[str] = "parallel"

    branches: abc.Sequence[AgentName]
    join: Join = "all"

    @property
    def children(self) -> abc.Sequence[str]:
        return self.branches


class Map(Agent, frozen=True, kw_only=True):
    """Runs one agent on each item of a list."""

    kind: ClassVar[str] = "map"

    agent: AgentName
    over: Expression = "input"
    join: Join = "all"
    max_concurrency: Count = 1000
    max_failures: Tally | None = None
    """How many items may fail before the map does. Under `join: all`, a tolerated failure's output is null."""
    collect: bool = True
    """False drops the items' outputs, for a map that works through state. Its own output is then null."""

    @property
    def children(self) -> abc.Sequence[str]:
        return (self.agent,)


class Loop(Agent, frozen=True, kw_only=True):
    """Runs its body on its own last output until `until` is true, or for `max_rounds` rounds."""

    kind: ClassVar[str] = "loop"

    body: AgentName
    until: Expression | None = None
    max_rounds: Count = 10
    on_exhausted: Literal["last", "fail"] = "last"

    @property
    def children(self) -> abc.Sequence[str]:
        return (self.body,)


class Router(Agent, frozen=True, kw_only=True):
    """Runs the agent of the first route that applies, or else the default."""

    kind: ClassVar[str] = "router"

    routes: abc.Sequence[Route]
    default: AgentName | None = None

    @property
    def children(self) -> abc.Sequence[str]:
        targets = [route.to for route in self.routes]
        return (*targets, self.default) if self.default else tuple(targets)


KINDS: abc.Mapping[str, type[Agent]] = {cls.kind: cls for cls in (Function, LLM, Sequence, Parallel, Map, Loop, Router)}


class Outline(Spec, frozen=True, kw_only=True):
    """The top level of a topology."""

    name: Filled = "topology"
    root: Annotated[str, Role.ROOT] | None = None
    agents: abc.Mapping[str, Agent]
    models: abc.Mapping[str, ModelSpec] = {}
    state: abc.Mapping[str, StateKey] = {}
    limits: Limits = Limits()
