"""What a topology is made of. A file and a Python program build the same specs, under the same names."""

import itertools
from collections import abc
from datetime import timedelta
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from msgspec import UNSET, Struct, field

from .check import digraphs
from .durations import seconds_of
from .frozen import FrozenDict
from .rules import OneOrMore, Range, Regex, Role
from .wording import keyword_repr, public_url

Count: TypeAlias = Annotated[int, Range(1)]
CountOrZero: TypeAlias = Annotated[int, Range(0)]
NonNegative: TypeAlias = Annotated[float, Range(0)]
Positive: TypeAlias = Annotated[float, Range(0, open=True)]
NonBlank: TypeAlias = Annotated[str, Regex(r"(?s)\s*\S.*", "text that is not empty")]
VariableName: TypeAlias = Annotated[str, Regex(r"\w+", "the name of an environment variable, not the key itself")]
AgentName: TypeAlias = Annotated[str, Role.CHILD]
Callee: TypeAlias = Annotated[str, Role.CALLEE]
Asked: TypeAlias = Annotated[str, Role.ASKED]
Duration: TypeAlias = Annotated[float | str | timedelta, Role.DURATION]
Url: TypeAlias = Annotated[str, Regex(r"(?i)https?://\S+", "a URL that starts with http:// or https://")]
Template: TypeAlias = Annotated[str | abc.Callable[..., str], Role.TEMPLATE]
Expression: TypeAlias = Annotated[str | abc.Callable[..., object], Role.EXPRESSION]
"""In Python, a template or an expression may be a pure function, whose parameters name the variables that it reads."""
Join: TypeAlias = Literal["all", "settled", "first"] | Count
Provider: TypeAlias = Literal["openai", "anthropic", "ollama"]
ReducerName: TypeAlias = Literal["append", "sum", "merge", "last"]
Reducer: TypeAlias = ReducerName | abc.Callable[[Any, Any], Any]

SECRET_KEYS = ("env", "headers")
"""The keys whose values may hold credentials, and so never appear in a repr or an error message."""


class Spec(Struct, frozen=True, kw_only=True):
    """The base of every spec. A `Topology` checks the specs that it is given, and keeps frozen copies."""


class _Redacted(Spec, frozen=True, kw_only=True):
    """A spec that may hold credentials. Its repr, which tracebacks and test reports show, leaves them out."""

    def __rich_repr__(self) -> list[tuple[str, Any]]:
        given = ((key, getattr(self, key)) for key in self.__struct_fields__)
        return [(key, _redact(key, value)) for key, value in given if value is not None]

    def __repr__(self) -> str:
        return keyword_repr(self, self.__rich_repr__())


def _redact(key: str, value: Any) -> Any:
    if key in SECRET_KEYS:
        return dict.fromkeys(value, "...") if isinstance(value, abc.Mapping) else "..."
    return public_url(str(value)) if key in ("url", "base_url") else value


class Price(Spec, frozen=True, kw_only=True):
    """What a million tokens cost, in any one currency. Reading and writing the cache cost `input` if left out."""

    input: NonNegative = 0
    output: NonNegative = 0
    cached_input: NonNegative | None = None
    cache_write: NonNegative | None = None


class NoPrice(Price, frozen=True, kw_only=True):
    """Stands in where no price was given. Unlike a price of 0, it does not say that tokens are free."""


class ModelSpec(_Redacted, frozen=True, kw_only=True):
    """A model at a provider, and the limits on its use."""

    provider: Provider
    name: NonBlank
    base_url: Url | None = None
    api_key_env: VariableName | None = None
    headers: abc.Mapping[str, str] | None = None
    params: abc.Mapping[str, Any] | None = None
    price: Price | None = None
    max_concurrency: Count = 64
    max_retries: CountOrZero = 4
    rpm: Positive | None = None
    tpm: Positive | None = None
    timeout: Positive = 600
    """How many seconds the provider may stay silent before a request counts as failed."""
    protocol: Literal["responses", "chat"] | None = None
    """Which of OpenAI's protocols to use. By default the URL decides, and the server's errors can change that."""
    cache: bool | None = None
    """Whether to use the provider's prompt cache. By default it is used only with Anthropic's own API."""
    fallback: Annotated[abc.Sequence[Annotated[NonBlank, Role.FALLBACK]], OneOrMore()] = ()
    """The models to try, in this order, when this model is down. A single name may be written without a list."""


class McpTool(Spec, frozen=True, kw_only=True):
    """The options of one tool of an MCP server. What is left out is as the server's spec says."""

    idempotent: bool | None = None
    needs_approval: bool | None = None
    timeout: Positive | None = None
    max_output: Count | None = None
    polls: bool | None = None


class McpServer(_Redacted, frozen=True, kw_only=True):
    """An MCP server: a `command` that speaks on its standard streams, or a `url` that speaks streamable HTTP.

    `${NAME}` in `url`, or in a value of `env` or `headers`, stands for that environment variable.
    """

    command: abc.Sequence[str] | None = None
    env: abc.Mapping[str, str] | None = None
    cwd: NonBlank | None = None
    """The command's working directory. In a topology file it is relative to that file's folder, the default."""
    url: Url | None = None
    headers: abc.Mapping[str, str] | None = None
    connect_timeout: Positive = 30
    """How many seconds the server may take to start, and to list its tools."""
    idempotent: bool = False
    needs_approval: bool = False
    timeout: Positive | None = None
    tools: abc.Mapping[str, McpTool] | None = None
    max_output: Count | None = None
    polls: bool = False


class StateKey(Spec, frozen=True, kw_only=True):
    """How writes to one key of the state combine, what it starts as, and whether it outlives the run."""

    reduce: Annotated[Reducer, Role.REDUCER] | None = None
    default: Any = UNSET
    scope: Literal["session", "run"] = "session"
    from_client: bool = False
    """Whether an AG-UI client may set it, when it starts a run."""


class Limits(Spec, frozen=True, kw_only=True):
    """What one run may spend."""

    max_tokens: Count | None = None
    max_cost: Positive | None = None
    max_seconds: Positive | None = None
    max_depth: Annotated[int, Range(1, 200)] = 50


class Retry(Spec, frozen=True, kw_only=True):
    """`attempts` includes the first. The wait starts at `backoff` seconds and doubles up to `max_backoff`."""

    attempts: Count = 3
    backoff: NonNegative = 0.5
    max_backoff: NonNegative = 30
    jitter: Annotated[float, Range(0, 1)] = 0.5
    """The largest fraction, from 0 to 1, by which each wait is randomly shortened."""


class Memory(Spec, frozen=True, kw_only=True):
    """Continue the conversation, but bound it in one of two ways. A turn is a prompt and all that answered it."""

    last_turns: Count | None = None
    summarize_after_tokens: Count | None = None


class Route(Spec, frozen=True, kw_only=True):
    """Where a router goes when an expression is true."""

    when: Expression
    to: AgentName


class Edge(Spec, frozen=True, kw_only=True):
    """A way from one node of a graph to another, taken unless `when` is false. A file calls `source` `from`."""

    source: AgentName = field(name="from")
    to: AgentName
    when: Expression | None = None


def split_chain(chain: str) -> list[str]:
    """The names in `a -> b -> c`."""
    return [name.strip() for name in chain.split("->")]


class Traits(Struct, frozen=True, kw_only=True):
    """All that the log's fold, the session and the displays know about a kind of agent."""

    leaf: bool = False
    """The agent does work itself, logs its output and can receive messages. Other kinds only run their children."""
    converses: bool = False
    """The agent holds a conversation with a model, and can hand the conversation off to another agent."""
    remote: bool = False
    """The agent's steps record the status of a task in another system. A new attempt may go on following that task."""
    sequential: bool = False
    """The children run one at a time, and each sees the state that the earlier children wrote."""
    positional: bool = False
    """A child's index is its position in the spec's `children`."""
    runs_all: bool = False
    """The agent starts all of its `children`, so the list must not change once the agent has finished."""
    per_item: bool = False
    """The agent runs one child for each item of its input."""
    entity: bool = False
    """The agent has an address and a mailbox. Where it stands in a run, it is asked, and its answer is the output."""


class Agent(Spec, frozen=True, kw_only=True):
    """The keys that every kind of agent takes."""

    kind: ClassVar[str]
    _traits: ClassVar[Traits] = Traits()

    description: str | None = None
    save_as: NonBlank | None = None
    retry: Retry | None = None
    timeout: Positive | None = None
    result: Expression | None = None
    placement: Literal["ray"] | None = None
    """Where this agent and its descendants run, if the system has a cluster."""

    @property
    def children(self) -> abc.Sequence[str]:
        """The agents that this one runs, in declared order."""
        return ()


class Function(Agent, frozen=True, kw_only=True):
    """Runs `run(ctx, input)`, plain or async."""

    kind: ClassVar[str] = "function"
    _traits = Traits(leaf=True)

    run: Annotated[abc.Callable[..., Any], Role.FUNCTION]
    calls: abc.Sequence[Callee] = ()
    tells: abc.Sequence[Annotated[str, Role.LISTENER]] = ()
    """Entities, and agents of the same run."""
    asks: abc.Sequence[Asked] = ()


class LLM(Agent, frozen=True, kw_only=True):
    """Asks a model, and runs the tools that it calls, until it answers."""

    kind: ClassVar[str] = "llm"
    _traits = Traits(leaf=True, converses=True)

    instruction: Template | None = None
    prompt: Template | None = None
    model: Annotated[NonBlank, Role.MODEL] = "default"
    params: abc.Mapping[str, Any] | None = None
    tools: abc.Sequence[Annotated[abc.Callable[..., Any] | str, Role.TOOL]] = ()
    """Functions, `mcp:server` and `mcp:server/tool`."""
    calls: abc.Sequence[Callee] = ()
    hands_off_to: abc.Sequence[Annotated[str, Role.HANDOFF]] = ()
    output: Annotated[Any, Role.TYPE] = None
    max_turns: Count = 20
    max_concurrency: Count = 16
    memory: bool | Memory | None = None
    max_output: Count | None = None
    """How many characters of a tool's result the model is shown, unless the tool has a limit of its own."""
    on_max_turns: Literal["fail", "answer"] = "fail"
    asks: abc.Sequence[Asked] = ()
    """Entities. The model gets the tool `ask_NAME` for each."""
    tells: abc.Sequence[Annotated[str, Role.TOLD]] = ()
    """Entities. The model gets the tool `tell_NAME` for each."""


class A2A(Agent, _Redacted, frozen=True, kw_only=True):
    """Gives its input to a remote agent over the A2A protocol. `url` is that agent's base URL, or its card's.

    `${NAME}` in `url`, or in a value of `headers`, stands for that environment variable.
    """

    kind: ClassVar[str] = "a2a"
    _traits = Traits(leaf=True, remote=True)

    url: Url
    headers: abc.Mapping[str, str] | None = None


class Sequence(Agent, frozen=True, kw_only=True):
    """Runs its steps in turn, each on the output of the one before."""

    kind: ClassVar[str] = "sequence"
    _traits = Traits(sequential=True, positional=True, runs_all=True)

    steps: abc.Sequence[AgentName]

    @property
    def children(self) -> abc.Sequence[str]:
        return self.steps


class Parallel(Agent, frozen=True, kw_only=True):
    """Runs its branches at once, on the same input."""

    kind: ClassVar[str] = "parallel"
    _traits = Traits(positional=True, runs_all=True)

    branches: abc.Sequence[AgentName]
    join: Join = "all"

    @property
    def children(self) -> abc.Sequence[str]:
        return self.branches


class Map(Agent, frozen=True, kw_only=True):
    """Runs one agent on each item of a list. With a `source` or a `sink` it streams, and keeps no finished item."""

    kind: ClassVar[str] = "map"
    _traits = Traits(per_item=True)

    agent: AgentName
    over: Expression = "input"
    join: Join = "all"
    max_concurrency: Count = 1000
    max_failures: CountOrZero | None = None
    """How many items may fail before the map does. Under `join: all`, a tolerated failure's output is null."""
    collect: bool = True
    """False drops the items' outputs, for a map that works through state. Its own output is then null."""
    source: Annotated[abc.Callable[..., Any], Role.SOURCE] | None = None
    """A plain or async generator of `(ctx, input)`, which gives the items in place of `over`."""
    sink: Annotated[abc.Callable[..., Any], Role.SINK] | None = None
    """Is called with `(ctx, result)` for each item, in order and at least once."""
    isolate: bool = False
    """Whether each item is as a run of its own: it is the `task`, and what it writes to the state ends with it."""
    task: Expression | None = None
    """With `isolate`, an item's `task`, if that is not the item itself. Here `input` is the item."""

    @property
    def streams(self) -> bool:
        return self.source is not None or self.sink is not None

    @property
    def children(self) -> abc.Sequence[str]:
        return (self.agent,)


class Loop(Agent, frozen=True, kw_only=True):
    """Runs its body on its own last output until `until` is true, or for `max_rounds` rounds."""

    kind: ClassVar[str] = "loop"
    _traits = Traits(sequential=True)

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


class Graph(Agent, frozen=True, kw_only=True):
    """Runs each node once every edge into it is decided, if one of them was taken."""

    kind: ClassVar[str] = "graph"
    _traits = Traits(positional=True)

    edges: Annotated[abc.Sequence[Edge | str], Role.EDGES]
    """A string is a chain of edges, such as `a -> b -> c`. Loading expands chains, so a `Topology` has only `Edge`s."""

    @property
    def links(self) -> tuple[Edge, ...]:
        """The edges in declared order, with each chain expanded into its edges."""
        links: list[Edge] = []
        for edge in self.edges:
            if isinstance(edge, str):
                links += (Edge(source=source, to=to) for source, to in itertools.pairwise(split_chain(edge)))
            else:
                links.append(edge)
        return tuple(links)

    @property
    def children(self) -> abc.Sequence[str]:
        """The nodes in topological order. Ties are in order of first mention."""
        return digraphs.topological_order(digraphs.successors((edge.source, edge.to) for edge in self.links))


class Entity(Agent, frozen=True, kw_only=True):
    """For each key, a durable mailbox and a session. Each message is the input of one run of `agent` there."""

    kind: ClassVar[str] = "entity"
    _traits = Traits(leaf=True, entity=True)

    agent: Annotated[str, Role.HANDLER]
    """The handler. It runs in the entity's own session, so it is not one of `children`."""
    key: Expression | None = None
    """Which entity a caller reaches, from the caller's `input`, `task` and `state`."""
    any_key: bool = False
    """Whether a model may choose the key."""
    max_mailbox: Count = 100_000
    keep: Duration | None = None
    """How long finished runs stay in the log. Loading converts it, so a `Topology` has only seconds."""

    @property
    def keep_seconds(self) -> float | None:
        return None if self.keep is None else seconds_of(self.keep)


KINDS: abc.Mapping[str, type[Agent]] = {
    cls.kind: cls for cls in (Function, LLM, A2A, Sequence, Parallel, Map, Loop, Router, Graph, Entity)
}


def traits_of(kind: str) -> Traits:
    """The traits of a kind of agent. For an unknown kind, such as "tool" for a tool call's branch, all are false."""
    return KINDS.get(kind, Agent)._traits


class Schedule(Spec, frozen=True, kw_only=True):
    """Tells one entity the same message at each tick of a cron line."""

    entity: Annotated[str, Role.SCHEDULED]
    key: Annotated[str | int, Role.ENTITY_KEY]
    """The key itself, not an expression. Loading turns an integer into its digits, so a `Topology` has only text."""
    message: Any = None
    cron: Annotated[str, Role.CRON]
    timezone: Annotated[str, Role.TIMEZONE] = "UTC"


class TopologySpec(Spec, frozen=True, kw_only=True):
    """The top level of a topology."""

    name: NonBlank = "topology"
    root: Annotated[str, Role.ROOT] | None = None
    agents: abc.Mapping[str, Agent]
    models: abc.Mapping[str, ModelSpec] = FrozenDict()
    mcp: abc.Mapping[str, McpServer] = FrozenDict()
    state: abc.Mapping[str, StateKey] = FrozenDict()
    limits: Limits = Limits()
    schedules: abc.Mapping[str, Schedule] = FrozenDict()
