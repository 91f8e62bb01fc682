"""What the limiter knows of one model's prompt cache. Pure: the limiter gives it the time.

A cache entry can be read only once the reply to the request that wrote it has begun. So if a fan-out's requests all
leave at once, each pays to write the same entry. Of the requests that share a cold prefix, one is therefore sent as
its writer, and the others are held until that one's reply begins.
"""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T")

CACHE_SECONDS = 300.0
"""How long an entry outlives its last use. This is the shortest that providers offer."""
HOLD_SECONDS = 20.0
"""The longest that requests wait for a writer."""
GATHER_SECONDS = 0.02
"""How long a request with a new prefix waits to learn whether others share it. An unread write costs extra."""
MAX_PREFIXES = 10_000


class _Prefix(Generic[T]):
    def __init__(self) -> None:
        self.shared = False
        self.seen_at = self.warm_until = 0.0
        self.writer: T | None = None
        self.held: dict[T, None] = {}
        self.deadline = 0.0
        """When the wait for a writer ends. A writer that fails leaves it in place for the next."""


class Prefixes(Generic[T]):
    """`T` is whatever stands for a request. A method that frees requests returns them, oldest first."""

    def __init__(self) -> None:
        self._known: OrderedDict[bytes, _Prefix[T]] = OrderedDict()
        self._holding: dict[bytes, _Prefix[T]] = {}
        """The prefixes for which requests are being held."""

    @property
    def forgotten_at(self) -> float:
        return self._known[next(reversed(self._known))].seen_at + CACHE_SECONDS if self._known else 0

    def arrive(self, keys: Iterable[bytes], now: float, *, gather: bool) -> list[T]:
        """Count a new request. With `gather`, it would write only if another shares its prefix."""
        while self._known and (
            len(self._known) > MAX_PREFIXES or next(iter(self._known.values())).seen_at + CACHE_SECONDS < now
        ):
            self._known.popitem(last=False)
        freed: list[T] = []
        for key in keys:
            prefix = self._known.pop(key, None) or self._holding.get(key)
            if prefix is None:
                prefix = _Prefix()
                if gather:
                    prefix.deadline, self._holding[key] = now + GATHER_SECONDS, prefix
            elif not prefix.shared:
                prefix.shared = True
                if prefix.writer is None:
                    freed += self._release(key)
            prefix.seen_at, self._known[key] = now, prefix
        return freed

    def is_shared(self, keys: Iterable[bytes]) -> bool:
        return any(self._known[key].shared for key in keys if key in self._known)

    def hold(self, request: T, keys: Iterable[bytes], now: float) -> tuple[bytes, float] | None:
        """Keep a request that is about to be sent, if it should wait. Gives the prefix, and when to call `expire`."""
        for key in keys:
            if (prefix := self._holding.get(key)) and now < prefix.deadline:
                prefix.held[request] = None
                return key, prefix.deadline
        return None

    def send(self, request: T, keys: Iterable[bytes], now: float) -> None:
        """A request that marks these prefixes is being sent. It is the writer of those that are cold."""
        for key in keys:
            if (prefix := self._known.get(key)) is None or prefix.writer is not None:
                continue
            if now < prefix.warm_until:
                prefix.warm_until = now + CACHE_SECONDS
                continue
            if prefix.deadline <= now:
                prefix.deadline = now + HOLD_SECONDS
            prefix.writer, self._holding[key] = request, prefix

    def settle(self, request: T, keys: Iterable[bytes], now: float, *, written: bool) -> list[T]:
        """A request's reply has begun, or the request has ended without one."""
        freed: list[T] = []
        for key in keys:
            if (prefix := self._holding.get(key)) is None:
                continue
            prefix.held.pop(request, None)
            if written:
                prefix.warm_until = now + CACHE_SECONDS
                freed += self._release(key)
            elif prefix.writer is request:
                freed += self._release(key, prefix.deadline)
            elif prefix.writer is None and not prefix.held:
                self._release(key)
        return freed

    def expire(self, key: bytes, deadline: float) -> list[T]:
        if (prefix := self._holding.get(key)) is None or prefix.deadline != deadline:
            return []
        if prefix.writer is not None:  # Treat it as warm, or the held requests would elect a writer and wait again.
            prefix.warm_until = deadline + HOLD_SECONDS
        return self._release(key)

    def release_all(self) -> list[T]:
        return [request for key in list(self._holding) for request in self._release(key)]

    def _release(self, key: bytes, deadline: float = 0) -> list[T]:
        if (prefix := self._holding.pop(key, None)) is None:
            return []
        freed, prefix.held, prefix.writer, prefix.deadline = list(prefix.held), {}, None, deadline
        return freed
