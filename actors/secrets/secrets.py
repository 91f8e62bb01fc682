"""A system's secrets, and the masking of any message or event.

The journal masks each event, and the system each command, so nothing unmasked reaches the store. That alone would give
live code other values than a replay. So an agent also masks what it both logs and goes on to use, such as a step's
result. Masking twice changes nothing, which is why those may overlap.

A value is masked by its structure, with no list of fields: each text and each JSON value in it is, unless the field is
annotated as a `Name` or an `Identifier`.
"""

import contextvars
import re
from collections.abc import Iterator, Sequence
from types import MappingProxyType
from typing import Any, TypeVar

from msgspec import Raw
from msgspec.structs import replace

from ...topology.errors import TellaskError
from ...topology.values import Json, record
from ..errors import Refused
from ..log.cells import split_object
from ..log.events import Event, ItemRetried, decode_event, encode_event
from ..log.raised import Raised
from ..masking import run_secrets
from ..message import Frozen, Identifier
from ..ports.model import Document, Image, Opaque, Text, ToolCall
from .fields import fields_of
from .json_values import JsonMasker
from .stream import MaskedStream
from .text import ANY_MASK, Matcher

T = TypeVar("T")
E = TypeVar("E", bound=Event)

_ANY_MASK = re.compile(ANY_MASK.pattern.encode())


class Secrets:
    """Immutable, and false if there are none. What holds no secret is given back as the same object."""

    def __init__(self, forms: Sequence[str] = (), patterns: Sequence[re.Pattern[str]] = ()) -> None:
        self._matcher = Matcher(forms, patterns)
        self._json = JsonMasker(self._matcher)
        self._has_any = bool(forms or patterns)

    def __bool__(self) -> bool:
        return self._has_any

    def __reduce__(self) -> tuple[Any, ...]:
        return Secrets, (self._matcher.forms, self._matcher.patterns)

    def mask(self, value: T) -> T:
        """Text, JSON, a message or an event, or a tuple of those, with a mask in place of each secret."""
        return self._mask(value) if self._has_any else value

    def are_in(self, value: object) -> bool:
        return self.mask(value) is not value

    def checked(self, value: T, error: type[TellaskError] = Refused) -> T:
        """As `mask`, but raises if one of the value's identifiers holds a secret."""
        if not self._has_any:
            return value
        self.check_identifiers(value, error)
        return self.mask(value)

    def check_identifiers(self, value: object, error: type[TellaskError] = Refused) -> None:
        for name, kind in _identifiers_in(value) if self._has_any else ():
            if not kind.may_hold_mask or self.are_in(name):
                self.check_identifier(name, kind.what, error)

    def check_identifier(self, name: object, what: str, error: type[TellaskError] = Refused) -> None:
        """Masked, two identifiers could become one. That has happened already to one that is made from a mask."""
        if self._has_any and isinstance(name, str) and ANY_MASK.search(shown := self.mask(name)):
            raise error(f"{what} must not hold a secret, since masking could make two of them the same: {shown!r:.80}")

    def for_log(self, event: E) -> E:
        """The event as it is logged. It is `masked` if it holds a mask, however early that was put there."""
        event = self._mask(event)
        return replace(event, masked=True) if _ANY_MASK.search(encode_event(event)) else event

    def stream(self) -> MaskedStream:
        return MaskedStream(self._matcher)

    def context(self) -> contextvars.Context:
        """A copy of the current context, in which errors are masked with these secrets as they are recorded."""
        context, secrets = contextvars.copy_context(), self if self._has_any else None
        if run_secrets.get() is not secrets:
            context.run(run_secrets.set, secrets)
        return context

    def _mask(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._matcher.mask(value)
        if type(value) is Raw:
            return self._json.value(value)
        if isinstance(value, Frozen):
            changes = self._changes(value)
            return replace(value, **changes) if changes else value
        if isinstance(value, tuple | list):
            return self._mask_items(value) if value else value
        if isinstance(value, MappingProxyType):
            return MappingProxyType({**value, **changes}) if (changes := self._changes_in(value)) else value
        return value

    def _changes(self, value: Frozen) -> dict[str, Any]:
        changes = {}
        for name in fields_of(type(value)).masked:
            if (old := getattr(value, name)) is not None and (new := self._mask_field(value, name, old)) is not old:
                changes[name] = new
        return changes

    def _changes_in(self, members: Any) -> dict[str, Any]:
        return {key: new for key, old in members.items() if (new := self._mask(old)) is not old}

    def _mask_field(self, owner: Frozen, name: str, value: Any) -> Any:
        """A few fields have a structure that their type does not show."""
        match name:
            case "arguments" if type(owner) is ToolCall:
                return self._json.arguments(value)
            case "opaque" if self._is_dropped(value):
                return None
            case "data" if isinstance(owner, Image | Document):
                return self._json.file(value)
            case "url":
                return self._json.url(value)
            case "attributes_json" if type(owner) is Raised:
                changes = self._changes_in(attributes := split_object(bytes(value)))
                return record({**attributes, **changes}) if changes else value
            case "history" if type(owner) is ItemRetried:
                events = tuple(decode_event(bytes(line)) for line in value)
                return value if (new := self._mask(events)) is events else tuple(Json(encode_event(e)) for e in new)
        return self._mask(value)

    def _mask_items(self, items: Sequence[Any]) -> Sequence[Any]:
        new = [each if type(each) is Opaque else self._mask(each) for each in items if not self._is_dropped(each)]
        # The texts of a message are read as one, so a secret may be split between them.
        texts = [each.text for each in items if type(each) is Text]
        if len(texts) > 1 and (whole := self._mask("".join(texts))) != "".join(e.text for e in new if type(e) is Text):
            first = next(position for position, each in enumerate(new) if type(each) is Text)
            new = [*new[:first], Text(whole), *(each for each in new[first:] if type(each) is not Text)]
        return items if len(new) == len(items) and all(a is b for a, b in zip(new, items, strict=True)) else tuple(new)

    def _is_dropped(self, part: object) -> bool:
        """An opaque part is signed, or means something only whole."""
        return type(part) is Opaque and self._json.is_in_strings(bytes(part.data_json).decode())


NO_SECRETS = Secrets()


def _identifiers_in(value: object) -> Iterator[tuple[object, Identifier]]:
    if isinstance(value, tuple):
        for each in value:
            yield from _identifiers_in(each)
    elif isinstance(value, Frozen):
        fields = fields_of(type(value))
        yield from ((getattr(value, name), kind) for name, kind in fields.identifiers)
        for name in fields.masked:
            yield from _identifiers_in(getattr(value, name))
