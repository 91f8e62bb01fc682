"""What a topology is made of. A file and a Python program build the same specs, under the same names."""

from collections import abc
from typing import Any, ClassVar, Literal, TypeAlias

from msgspec import UNSET, Struct

Join: TypeAlias = Literal["all", "settled"]
Reducer: TypeAlias = Literal["append", "sum", "merge", "last"] | abc.Callable[[Any, Any], Any]


class Spec(Struct, frozen=True, kw_only=True):
    """The base of every spec. A `Topology` checks the specs that it is given, and keeps frozen copies."""


class Price(Spec, frozen=True, kw_only=True):
    """What a million tokens cost, in any one currency."""

    input: float = 0
    output: float = 0


class ModelSpec(Spec, frozen=True, kw_only=True):
    """A model at a provider, and the limits on its use."""

    provider: Literal["openai", "anthropic", "ollama"]
    name: str
    base_url: str | None = None
    api_key_env: str | None = None
    headers: abc.Mapping[str, str] | None = None
    params: abc.Mapping[str, Any] | None = None
    price: Price | None = None
    max_concurrency: int = 64
    max_retries: int = 4
    rpm: float | None = None
    tpm: float | None = None
    timeout: float = 600
    """How many seconds the provider may stay silent before a request counts as failed."""


class StateKey(Spec, frozen=True, kw_only=True):
    """How writes to one key of the state combine, what it starts as, and whether it outlives the run."""

    reduce: Reducer | None = None
    default: Any = UNSET
    scope: Literal["session", "run"] = "session"


class Limits(Spec, frozen=True, kw_only=True):
    """What one run may spend."""

    max_tokens: int | None = None
    max_cost: float | None = None
    max_seconds: float | None = None
    max_depth: int = 50


class Retry(Spec, frozen=True, kw_only=True):
    """`attempts` includes the first. The wait starts at `backoff` seconds and doubles up to `max_backoff`."""

    attempts: int = 3
    backoff: float = 0.5
    max_backoff: float = 30
    jitter: float = 0.5
    """The share of each wait, from 0 to 1, that chance may take off."""


class Memory(Spec, frozen=True, kw_only=True):
    """Continue the conversation, but send only the last turns. A turn is a prompt and all that answered it."""

    last_turns: int


class Route(Spec, frozen=True, kw_only=True):
    """Where a router goes when an expression is true."""

    when: str
    to: str


class Agent(Spec, frozen=True, kw_only=True):
    """The keys that every kind of agent takes."""

    kind: ClassVar[str]

    description: str | None = None
    save_as: str | None = None
    retry: Retry | None = None
    timeout: float | None = None
    result: str | None = None

    @property
    def children(self) -> abc.Sequence[str]:
        """The agents that this one runs, in declared order."""
        return ()


class Function(Agent, frozen=True, kw_only=True):
    """Runs `run(ctx, input)`, plain or async."""

    kind: ClassVar[str] = "function"

    run: abc.Callable[..., Any]
    tells: abc.Sequence[str] = ()


class LLM(Agent, frozen=True, kw_only=True):
    """Asks a model, and runs the tools that it calls, until it answers."""

    kind: ClassVar[str] = "llm"

    instruction: str | None = None
    prompt: str | None = None
    model: str = "default"
    params: abc.Mapping[str, Any] | None = None
    tools: abc.Sequence[abc.Callable[..., Any]] = ()
    output: Any = None
    max_turns: int = 20
    max_concurrency: int = 16
    memory: bool | Memory | None = None


class Sequence(Agent, frozen=True, kw_only=True):
    """Runs its steps in turn, each on the output of the one before."""

    kind: ClassVar[str] = "sequence"

    steps: abc.Sequence[str]

    @property
    def children(self) -> abc.Sequence[str]:
        return self.steps


class Parallel(Agent, frozen=True, kw_only=True):
    """Runs its branches at once, on the same input."""

    kind: ClassVar[str] = "parallel"

    branches: abc.Sequence[str]
    join: Join = "all"

    @property
    def children(self) -> abc.Sequence[str]:
        return self.branches


class Map(Agent, frozen=True, kw_only=True):
    """Runs one agent on each item of a list."""

    kind: ClassVar[str] = "map"

    agent: str
    over: str = "input"
    join: Join = "all"
    max_concurrency: int = 1000
    max_failures: int | None = None
    """How many items may fail before the map does. Under `join: all`, a tolerated failure's output is null."""
    collect: bool = True
    """False drops the items' outputs, for a map that works through state. Its own output is then null."""

    @property
    def children(self) -> abc.Sequence[str]:
        return (self.agent,)


class Loop(Agent, frozen=True, kw_only=True):
    """Runs its body on its own last output until `until` is true, or for `max_rounds` rounds."""

    kind: ClassVar[str] = "loop"

    body: str
    until: str | None = None
    max_rounds: int = 10
    on_exhausted: Literal["last", "fail"] = "last"

    @property
    def children(self) -> abc.Sequence[str]:
        return (self.body,)


class Router(Agent, frozen=True, kw_only=True):
    """Runs the agent of the first route that applies, or else the default."""

    kind: ClassVar[str] = "router"

    routes: abc.Sequence[Route]
    default: str | None = None

    @property
    def children(self) -> abc.Sequence[str]:
        targets = [route.to for route in self.routes]
        return (*targets, self.default) if self.default else tuple(targets)
