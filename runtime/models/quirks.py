"""Everything that differs between providers, as data: URLs, limits, and the wording of their errors.

Lists of models go out of date, so few rules name a model. Instead, `FIX_RULES` maps the error with which a provider
rejects a request to the change that makes the request acceptable.
"""

import enum
import re
from typing import Literal, NamedTuple, TypeAlias

from ...topology.specs import Provider

Protocol: TypeAlias = Literal["chat", "responses", "messages"]

ROUTES: dict[Protocol, str] = {"chat": "/chat/completions", "responses": "/responses", "messages": "/messages"}


class Defaults(NamedTuple):
    """A provider's defaults. `own_protocol` and `own_cache` apply only at the vendor's own API."""

    url: str
    url_variable: str
    protocols: tuple[Protocol, ...]
    """The first protocol is the one that compatible servers are most likely to support."""
    key_variables: tuple[str, ...] = ()
    own_protocol: Protocol | None = None
    own_cache: bool = False


PROVIDERS: dict[Provider, Defaults] = {
    "openai": Defaults(
        "https://api.openai.com", "OPENAI_BASE_URL", ("chat", "responses"), ("OPENAI_API_KEY",), "responses"
    ),
    "anthropic": Defaults(
        "https://api.anthropic.com",
        "ANTHROPIC_BASE_URL",
        ("messages",),
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        own_cache=True,
    ),
    "ollama": Defaults("127.0.0.1", "OLLAMA_HOST", ("chat", "responses")),
}


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE | re.DOTALL)


# Models that are known by name, wherever they are served.

NO_USER_AFTER_TOOL = _any_of("[sx]tral")
"""Mistral's models reject a user message that directly follows a tool message."""
TAKES_CACHE_CONTROL = _any_of("claude")
"""Models for which gateways pass `cache_control` in a Chat Completions request on to Anthropic."""

# Parameters of requests.

CHAT_ONLY_PARAMS: dict[str, object] = {
    **dict.fromkeys(("audio", "function_call", "functions", "messages", "prediction", "seed", "web_search_options")),
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "modalities": ["text"],
    "n": 1,
    "stop": [],
}
"""Chat Completions params that Responses lacks, at least for the models that accept them.

Each maps to its neutral value, if it has one: a param with that value has no effect and can be dropped.
"""
MIN_OUTPUT_TOKENS = 16
"""The lowest `max_output_tokens` that OpenAI accepts in the Responses protocol."""
MESSAGES_MAX_TOKENS = 8192
ANTHROPIC_MAX_TOKENS = 32_000
"""Defaults for `max_tokens`, which Messages requires. Anthropic's models get more: they think within that limit."""
DROP_BLOCK_BETA = "thinking-binding-controls-2026-08-01"
NO_REASONING = " "
"""The shortest `reasoning_content` that DeepSeek and Kimi accept."""
NO_THOUGHT_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}
"""The placeholder signature that Gemini accepts on a tool call that another model made."""

# How a reply ends.

STOP_REASONS = frozenset({"stop", "tool_calls", "end_turn", "tool_use"})
CUT_OFF_REASONS = frozenset({"length", "max_tokens", "max_output_tokens"})
FULL_CONTEXT_REASONS = frozenset({"model_context_window_exceeded", "model_length"})
PAUSE_REASONS = frozenset({"pause_turn", "compaction"})
REFUSAL_REASONS = _any_of(
    "content_filter", "refusal", "sensitive", "safety", "recitation", "prohibited_content", "guardrail_intervened"
)
FAILURE_REASONS = _any_of("^(network_)?error$", "^abort$", "insufficient_system_resource", "malformed_function_call")

# Errors, by their `code` or `type`.

STATUS_OF_KIND = {
    **dict.fromkeys(("invalid_request_error", "context_length_exceeded", "invalid_prompt"), 400),
    **dict.fromkeys(("invalid_encrypted_content", "data_residency_mismatch"), 400),
    **dict.fromkeys(("authentication_error", "invalid_api_key"), 401),
    "billing_error": 402,
    "permission_error": 403,
    **dict.fromkeys(("not_found_error", "model_not_found"), 404),
    "request_too_large": 413,
    **dict.fromkeys(("rate_limit_error", "rate_limit_exceeded", "resource_unavailable", "flex_unavailable"), 429),
    **dict.fromkeys(("overloaded_error", "server_is_overloaded"), 529),
}
"""The HTTP status to assume for an error inside a stream, which has only a code or a type."""
BAD_INPUT_KINDS = _any_of("image")
OUT_OF_CREDIT_KINDS = frozenset({"insufficient_quota", "billing_not_active", "billing_error"})
"""Errors that mean the credit has run out. They may come with status 429, but waiting does not help."""
POLICY_KINDS = _any_of("^content_filter$", "_policy(_violation)?$")

# Errors, by their message.

POLICY = _any_of("content management policy", "violating our usage polic", "result of our safety system")
OUT_OF_CREDIT = _any_of("credit balance is too low")
TOO_LONG = _any_of(
    "context_length_exceeded",
    "(prompt|input) (is )?too long",
    r"exceeds? (the )?(available |maximum |max |model's )*context (window|limit|size|length)",
    "maximum (context|prompt|model|input) (length|limit)",
    "than the (model's )?context length",
    "context window exceeds",
    "exceeds the maximum number of tokens",
    "input tokens exceed",
    "reduce the length of the messages",
    "exceeded model token limit",
    "too many total text bytes",
    "range of input length",
    "prompt exceeds max length",
    r"prompt token count of \d+ exceeds",
    "max_new_tokens.? must be",
    r"current length is \d+ while limit",
    r"'(input|messages)\[\d+\]\.(content|output)\S*': string too long",
    "'(input|messages)': array too long",
)
WAIT = re.compile(r"""(?:retryDelay["']: ?["']|(?:retry|try again) (?:in|after) )((?:[\d.]+ ?[a-z]+ ?)+)""", re.I)
"""Matches a retry delay in the body of an error, such as `35s`, `1m43.2s` or `8 seconds`."""


class Fix(enum.Enum):
    """A change that makes a provider accept a request. The value completes "asking again ..." in an error message."""

    RESPONSES = "over Responses"
    CHAT = "over Chat Completions"
    NO_CONSTRAINT = "without the constraint on its answer"
    NEW_TOKEN_PARAM = "with max_completion_tokens"
    NO_CACHE_MARKS = "without cache marks"
    TYPED_ITEMS = "with types for the items of untyped lists"
    DROP_BLOCK = "with leave to drop such thinking"
    NO_DROP_BLOCK = "without block_binding"
    NO_THINKING = "without thinking, until this turn is over"
    NO_INCLUDE = "without asking for encrypted reasoning"
    NO_HOSTED_CALLS = "without the calls to the provider's own tools"
    BLANK_REASONING = "with blank reasoning where there is none"
    NO_SIGNATURE = "with a stand-in for each missing signature"
    NO_REASONING_CONTENT = "without `reasoning_content`"
    NO_REASONING_DETAILS = "without `reasoning_details`"
    NO_REASONING_FIELD = "without `reasoning`"
    OMIT_REASONING = "without the reasoning so far"
    OMIT_DOCUMENTS = "with a note in place of each earlier document"
    OMIT_IMAGES = "with a note in place of each earlier image"


class Rule(NamedTuple):
    pattern: re.Pattern[str]
    fixes: tuple[Fix, ...]
    statuses: tuple[int, ...] = (400, 404, 422)


def _forbids(field: str) -> re.Pattern[str]:
    no = "unsupported|not supported|not permitted|not allowed|forbidden|unknown|unrecogni[sz]ed|unexpected"
    return _any_of(rf"\b{field}\b.{{0,200}}({no})", rf"({no}).{{0,200}}\b{field}\b")


_NO_SUCH_PART = _any_of(r"unsupported content\[\]\.type", "(unsupported|unknown).{0,30}part type")
_NO_IMAGES = _any_of("(support|for) image input", "image input is not supported", "not a multimodal")
_ANY_ERROR = _any_of("")

FIX_RULES = (
    Rule(_any_of("not supported (with|by|in|on) the responses api"), (Fix.CHAT,)),
    Rule(_any_of("v1/responses"), (Fix.RESPONSES,)),
    Rule(_any_of("use .?max_completion_tokens"), (Fix.NEW_TOKEN_PARAM,)),
    Rule(_any_of("cache_control", "prompt_cache_breakpoint"), (Fix.NO_CACHE_MARKS,)),
    Rule(_any_of(r"\.items: missing field"), (Fix.TYPED_ITEMS,)),
    Rule(_any_of("bound to a different conversation"), (Fix.DROP_BLOCK,)),
    Rule(_any_of(_forbids("block_binding").pattern, "unexpected value.*anthropic-beta"), (Fix.NO_DROP_BLOCK,)),
    Rule(_any_of("must start with a thinking block", "expected .?thinking.? or"), (Fix.NO_THINKING,)),
    Rule(_any_of("encrypted content is not supported"), (Fix.NO_INCLUDE,)),
    Rule(_any_of("item with id '(?!rs_).*not found"), (Fix.NO_HOSTED_CALLS,)),
    Rule(_any_of("must be passed back", "reasoning.content.{0,40}(missing|required)"), (Fix.BLANK_REASONING,)),
    Rule(_any_of("(missing|required).{0,40}reasoning.content"), (Fix.BLANK_REASONING,)),
    Rule(_any_of("missing.{0,10}thought.signature"), (Fix.NO_SIGNATURE,)),
    Rule(_forbids("reasoning_content"), (Fix.NO_REASONING_CONTENT,)),
    Rule(_forbids("reasoning_details"), (Fix.NO_REASONING_DETAILS,)),
    Rule(_forbids("reasoning"), (Fix.NO_REASONING_FIELD,)),
    Rule(
        _any_of(
            "thinking.{0,80}(signature|cannot be modified|must contain)",
            "signature: field required",
            "signature.{0,40}thinking",
            "thought.signature",
            "bound to a different conversation",
            "encrypted.content",
            "provided without its required",
            "item with id .*not found",
        ),
        # Also turn thinking off, or the retry would be rejected for lacking the reasoning that was just omitted.
        (Fix.OMIT_REASONING, Fix.NO_THINKING),
    ),
    Rule(
        _any_of("response_format", "output_config", "(output|text).format", "schema", "grammar"), (Fix.NO_CONSTRAINT,)
    ),
    # Self-hosted servers and gateways reject a file with statuses that normally mean something else.
    Rule(_NO_SUCH_PART, (Fix.OMIT_DOCUMENTS,), (500, 501)),
    Rule(_any_of(_NO_IMAGES.pattern, _NO_SUCH_PART.pattern), (Fix.OMIT_IMAGES,), (404, 500, 501)),
    # Errors about files vary too much to list, so as a last resort try without files. That is undone if it fails too.
    Rule(_any_of("image"), (Fix.OMIT_IMAGES,), (400, 415, 422)),
    Rule(_ANY_ERROR, (Fix.OMIT_DOCUMENTS,), (400, 415, 422)),
    Rule(_ANY_ERROR, (Fix.OMIT_IMAGES,), (400, 415, 422)),
)
"""The first rule that matches a provider's error, and whose fixes change the request, is applied and remembered."""
