"""The rules that particular providers add to their protocol, as functions for the mock provider.

Each wraps the test's own function, and refuses in the words that the provider's SDK, docs or users' reports give.
"""

import hashlib
import json
from dataclasses import replace

from support.provider import SIGNATURE, Answer, Raw, Status, chat_chunk


def refusal(message, status=400):
    return Status(status, message, type="invalid_request_error")


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def unmarked(block):
    return {key: value for key, value in block.items() if key != "cache_control"}


def blocks_of(request):
    """A Messages request in the order in which Anthropic reads it: tools, system, messages."""
    system = request.body.get("system", [])
    system = [{"type": "text", "text": system}] if isinstance(system, str) else system
    return [*request.body.get("tools", ()), *system, *(block for m in request.messages for block in m["content"])]


def as_answer(response):
    return Answer(response) if isinstance(response, str) else response


class Claude:
    """Thinks before each reply, and binds that thinking to all that came before it."""

    BETA = "thinking-binding-controls-2026-08-01"
    BOUND = (
        "messages.1.content.0: Invalid `signature` in `thinking` block. The block is bound to a different "
        'conversation. Remove the block, or set `thinking.block_binding.prefix_mismatch_behavior` to "drop_block".'
    )
    MISSING = (
        "messages.1.content.0.type: Expected `thinking` or `redacted_thinking`, but found `tool_use`. When `thinking` "
        "is enabled, a final `assistant` message must start with a thinking block."
    )

    def __init__(self, respond, *, knows_binding=True):
        self.refused = []
        self._respond, self._knows_binding = respond, knows_binding

    def __call__(self, request):
        if fault := self._fault(request):
            self.refused.append(fault)
            return refusal(fault)
        signature = self._signature(blocks_of(request))
        return replace(as_answer(self._respond(request)), thinking="Hm.", signature=signature)

    def _signature(self, before):
        return digest([unmarked(block) for block in before if block.get("type") != "thinking"])

    def _fault(self, request):
        thinking, blocks = request.body.get("thinking", {}), blocks_of(request)
        binding = thinking.get("block_binding")
        if binding and not (self._knows_binding and self.BETA in request.headers.get("anthropic-beta", "").split(",")):
            return "thinking.block_binding: Extra inputs are not permitted"
        thoughts = [(n, block) for n, block in enumerate(blocks) if block.get("type") == "thinking"]
        stale = any(block["signature"] != self._signature(blocks[:n]) for n, block in thoughts)
        if stale and binding != {"prefix_mismatch_behavior": "drop_block"}:
            return self.BOUND
        in_a_turn = request.messages[-1]["content"][0]["type"] == "tool_result"
        if thinking.get("type") == "enabled" and in_a_turn and request.messages[-2]["content"][0]["type"] != "thinking":
            return self.MISSING
        return None


class Cache:
    """Anthropic's prompt cache, and its bill. A token is 4 bytes.

    An entry is written at each mark, if the prefix is long enough, and is found from a mark or the 20 blocks before
    one. It can be read only once the reply to its writer has begun, which the test says by calling `begin`.
    """

    PRICE = {"input": 3.0, "cached_input": 0.3, "cache_write": 3.75, "output": 15.0}  # noqa: RUF012
    SHORTEST = 1024

    def __init__(self):
        self.bill = 0.0
        self.answers = []
        self._entries, self._unreadable = set(), set()

    def begin(self):
        self._entries |= self._unreadable

    def charge(self, request, response):
        blocks = blocks_of(request)
        marks = [n + 1 for n, block in enumerate(blocks) if "cache_control" in block]
        if len(marks) > 4:
            return refusal("A maximum of 4 blocks with cache_control may be provided.")
        plain = list(map(unmarked, blocks))

        def tokens(count):
            return sum(len(json.dumps(block)) // 4 for block in plain[:count])

        reachable = {count for mark in marks for count in range(max(1, mark - 19), mark + 1)}
        read = max((tokens(count) for count in reachable if digest(plain[:count]) in self._entries), default=0)
        marks = [mark for mark in marks if tokens(mark) >= self.SHORTEST]
        written = max(0, max(map(tokens, marks), default=0) - read)
        self._unreadable |= {digest(plain[:mark]) for mark in marks}
        answer = replace(as_answer(response), input_tokens=tokens(None), cached_tokens=read, written_tokens=written)
        counts = (answer.input_tokens - read - written, read, written, answer.output_tokens)
        self.bill += sum(count * price for count, price in zip(counts, self.PRICE.values(), strict=True)) / 1e6
        self.answers.append(answer)
        return answer


def replies_in(request):
    return [message for message in request.messages if message["role"] == "assistant"]


def chat_stream(response, *reasoning, on_call=None):
    """An answer over Chat Completions, after deltas of reasoning in some provider's own form."""
    answer = as_answer(response)
    calls = [
        {"index": n, "id": f"c{n}", "function": {"name": call.name, "arguments": call.text}, **(on_call or {})}
        for n, call in enumerate(answer.calls)
    ]
    deltas = [*reasoning, {"content": answer.text, "tool_calls": calls}]
    return Raw([*(chat_chunk(**delta) for delta in deltas), chat_chunk("stop"), "[DONE]"])


def deepseek(respond):
    def serve(request):
        if not all(message.get("reasoning_content") for message in replies_in(request) if "tool_calls" in message):
            return refusal("The `reasoning_content` in the thinking mode must be passed back to the API.")
        return chat_stream(respond(request), {"reasoning_content": "Deep"}, {"reasoning_content": "ly."})

    return serve


def mistral(respond):
    def thinking(text, **fields):
        return {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": text}], **fields}]}

    def serve(request):
        for message in replies_in(request):
            for key in message.keys() - {"role", "content", "tool_calls"}:
                fault = {"type": "extra_forbidden", "loc": ["body", "messages", 1, "assistant", key]}
                body = {"object": "error", "message": {"detail": [fault | {"msg": "Extra inputs are not permitted"}]}}
                return Status(422, body=json.dumps(body).encode())
        return chat_stream(respond(request), thinking("Bien"), thinking(" sûr.", signature=SIGNATURE))

    return serve


def gemini(respond):
    def serve(request):
        for message in replies_in(request):
            for call in message.get("tool_calls", [])[:1]:
                signature = call.get("extra_content", {}).get("google", {}).get("thought_signature")
                if signature not in (SIGNATURE, "skip_thought_signature_validator"):
                    error = {
                        "code": 400,
                        "message": "Function call is missing a thought_signature in functionCall parts.",
                    }
                    return Status(400, body=json.dumps([{"error": error}]).encode())
        return chat_stream(respond(request), on_call={"extra_content": {"google": {"thought_signature": SIGNATURE}}})

    return serve


TOO_LONG = {
    "anthropic": "prompt is too long: {size} tokens > {most} maximum",
    "openai": "This model's maximum context length is {most} tokens. However, your messages resulted in {size} tokens.",
    "responses": "Your input exceeds the context window of this model. Please adjust your input and try again.",
}


def windowed(most, respond):
    """A model that takes so many tokens, of 4 bytes each."""

    def serve(request):
        if (size := int(request.headers["content-length"]) // 4) > most:
            return refusal(TOO_LONG[request.protocol].format(size=size, most=most))
        return respond(request)

    return serve
