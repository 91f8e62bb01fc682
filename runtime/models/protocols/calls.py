"""Puts streamed Chat Completions tool calls back together.

The protocol says that `index` tells calls apart. Servers give every call index 0, or none; leave ids empty, repeat
them, or change them in mid-call; and repeat the name on each fragment. What holds for all of them is that a call
opens with its name, so a fragment with no name continues a call if it can.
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
    """The call before, if nothing but a repeat of its name set this one apart from it."""

    @property
    def arguments(self) -> str:
        return joined(self.pieces)

    @property
    def is_whole(self) -> bool:
        if not self.pieces or not self.pieces[-1].rstrip().endswith("}"):
            return False
        try:
            msgspec.json.decode(self.arguments)
        except msgspec.DecodeError:
            return False
        return True

    @property
    def is_echo(self) -> bool:
        """Whether this only closed or restated the call before. Running it would run that call twice."""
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
        """Gives about how many characters of the fragment are kept."""
        function = fragment.function or Function()
        piece, open_call = function.arguments, self._by_index.get(fragment.index)
        # Nearly every fragment is only a further piece of the last call's arguments.
        is_plain = piece and type(piece) is str and not (fragment.id or function.name or fragment.extra_content)
        if is_plain and open_call and open_call is self._by_index[None] and piece[0] != "{":
            open_call.pieces.append(piece)
            return len(piece)
        name, id, index = function.name or "", str(fragment.id or ""), fragment.index
        call = self._by_id.get((index, id)) or self._by_index.get(index)
        if call is None and not (id or name) and self._calls and not self._calls[-1].is_whole:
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
            if call.pieces == ["{}"] and text.startswith("{"):  # an empty object held the arguments' place
                call.pieces.clear()
            call.pieces.append(text)
        if fragment.extra_content is not None:
            call.extra_content = fragment.extra_content
        return len(f"{id}{name}{piece or ''}{fragment.extra_content or ''}")

    def calls(self) -> list[ToolCall]:
        whole = []
        for call in self._calls:
            if call.is_echo or not (call.name or call.pieces):
                continue
            extra = call.extra_content
            opaque = None if extra is None else Opaque(PROTOCOL, encode_joined({"extra_content": extra}))
            whole.append(tool_call(call.name, call.arguments, call.id, opaque))
        return whole

    def _start(self, id: str, name: str, follows: _Call | None = None) -> _Call:
        self._calls.append(_Call(id, name, follows=follows))
        return self._calls[-1]

    def _named_again(self, call: _Call, id: str, name: str) -> _Call:
        """The call that a fragment with a name belongs to, when the call in its place already has one."""
        if id and call.id and id != call.id:
            return self._start(id, name)
        if name == call.name:
            return self._start(id, name, follows=call) if call.is_whole else call
        if call.id and not id and not call.pieces:  # the name itself comes in pieces
            call.name += name
            return call
        return self._start(id, name)
