"""Reassembles the tool calls of a Chat Completions stream from their fragments.

The protocol says that `index` tells calls apart. But some servers give every call index 0, or no index. Some leave ids
empty, repeat them or change them in mid-call, and some repeat the name in each fragment. On all servers a call starts
with its name, so a fragment with no name continues an existing call if it can.
"""

from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from ....actors.ports.model import Opaque, ToolCall
from .decoder import tool_call
from .surrogates import arguments_text, encode_joined, joined

PROTOCOL = "openai"


class Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class Fragment(Struct, gc=False):
    """One item of `tool_calls`, as it is on the wire."""

    index: int | None = None
    id: str | int | None = None
    function: Function | None = None
    extra_content: Any = None


@dataclass(slots=True)
class _Call:
    id: str
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    extra_content: Any = None
    follows: "_Call | None" = None
    """The previous call, if this call was started only because a fragment repeated that call's name."""

    @property
    def arguments(self) -> str:
        return joined(self.pieces)

    @property
    def is_complete(self) -> bool:
        if not self.pieces or not self.pieces[-1].rstrip().endswith("}"):
            return False
        try:
            msgspec.json.decode(self.arguments)
        except msgspec.DecodeError:
            return False
        return True

    @property
    def is_duplicate(self) -> bool:
        """Whether this is no real call, but the server closing or repeating the previous one. It must not run."""
        if self.follows is None:
            return False
        return not self.pieces or (bool(self.id) and self.arguments == self.follows.arguments)


class CallAssembler:
    """Gathers the calls of one reply, in the order in which they began."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._by_index: dict[int | None, _Call] = {}
        self._by_id: dict[tuple[int | None, str], _Call] = {}

    def add(self, fragment: Fragment) -> int:
        """Add a fragment, and return roughly how many characters it adds, for the limit on a reply's size."""
        function = fragment.function or Function()
        piece, open_call = function.arguments, self._by_index.get(fragment.index)
        # Fast path: nearly every fragment is just the next piece of the latest call's arguments.
        is_plain = piece and type(piece) is str and not (fragment.id or function.name or fragment.extra_content)
        if is_plain and open_call and open_call is self._by_index[None] and piece[0] != "{":
            open_call.pieces.append(piece)
            return len(piece)
        name, id, index = function.name or "", str(fragment.id or ""), fragment.index
        call = self._by_id.get((index, id)) or self._by_index.get(index)
        if call is None and not (id or name) and self._calls and not self._calls[-1].is_complete:
            call = self._calls[-1]
        if call is None:
            call = self._start(id, name)
        elif not call.name:
            call.name = name
        elif name:
            call = self._named_again(call, id, name)
        # A fragment with no index continues whichever call came last.
        self._by_index[index] = self._by_index[None] = call
        if id:
            call.id = call.id or id
            self._by_id[index, id] = call

        if function.arguments is not None and function.arguments != "":
            text = arguments_text(function.arguments)
            if call.pieces == ["{}"] and text.startswith("{"):  # The earlier "{}" was only a placeholder.
                call.pieces.clear()
            call.pieces.append(text)
        if fragment.extra_content is not None:
            call.extra_content = fragment.extra_content
        return len(f"{id}{name}{piece or ''}{fragment.extra_content or ''}")

    def calls(self) -> list[ToolCall]:
        whole = []
        for call in self._calls:
            if call.is_duplicate or not (call.name or call.pieces):
                continue
            extra = call.extra_content
            opaque = None if extra is None else Opaque(PROTOCOL, encode_joined({"extra_content": extra}))
            whole.append(tool_call(call.name, call.arguments, call.id, opaque))
        return whole

    def _start(self, id: str, name: str, follows: _Call | None = None) -> _Call:
        self._calls.append(_Call(id, name, follows=follows))
        return self._calls[-1]

    def _named_again(self, call: _Call, id: str, name: str) -> _Call:
        """Decide whether a fragment that has a name continues `call`, which has a name already, or starts a call."""
        if id and call.id and id != call.id:
            return self._start(id, name)
        if name == call.name:
            return self._start(id, name, follows=call) if call.is_complete else call
        if call.id and not id and not call.pieces:  # The name itself is streamed in pieces.
            call.name += name
            return call
        return self._start(id, name)
