"""The actor that decides when a model may be asked: concurrency, rates, retries, outages and cache warm-up.

It has one lane for each model in use, which all sessions share. A permit covers one request.
"""

import asyncio
from collections import OrderedDict
from typing import Any, Literal, TypeAlias

from .kernel.actor import LoopActor, Ref
from .kernel.core import Kernel
from .kernel.future import Future
from .message import Frozen
from .model import Model
from .prefixes import Prefixes

FIRST_BACKOFF_SECONDS = 0.25
MAX_BACKOFF_SECONDS = 8.0
FIRST_THROTTLED_SECONDS = 1.0
MAX_THROTTLED_SECONDS = 60.0
"""A throttle that names no wait is given time to pass: providers count their limits by the minute."""
MAX_RETRY_AFTER_SECONDS = 120.0
"""A provider that asks for a longer wait is out of quota, and the user should hear of it."""
TIMER_SLACK_SECONDS = 0.01
"""How much lost time pacing may make up, so that late timers do not lower a high rate."""
MAX_PATIENCE = 16
LANE_MEMORY_SECONDS = 60.0
FAILURES_OF_AN_OUTAGE = 5
"""So many in a row, among all of a model's requests, show that it is down before any has spent its retries."""
DOWN_SECONDS = 15.0
"""How long a model that is down is passed over, before one request tries it again."""

Holder: TypeAlias = Ref | str
"""An agent, or a unique name for one that is in another process."""


class Quota(Frozen, frozen=True):
    """The limits that one topology puts on a model. Requests whose `model` is the same object share a lane."""

    model: Model
    max_concurrency: int
    max_retries: int
    rpm: float | None = None
    tpm: float | None = None

    @property
    def lane(self) -> int:
        return id(self.model)


Grant: TypeAlias = Literal["go", "go and cache", "down"]


class Permit(Frozen, frozen=True):
    """Answered with a `Grant` when the holder may send one request, of about this many tokens.

    Only a request that `has_fallback` is told that the model is down.
    """

    holder: Holder
    quota: Quota
    tokens: int
    has_fallback: bool = False
    prefixes: tuple[bytes, ...] = ()
    """The digests of the request's openings that the provider could cache."""
    caches: bool = False
    """Whether it caches them in any case. If not, it is told to when another request shares one."""


class Begun(Frozen, frozen=True):
    """The reply has begun, so what the request has cached can be read."""

    holder: Holder


class Setback(Frozen, frozen=True):
    """The request failed, but might not again. Answered with the seconds to wait before a new `Permit`, or None."""

    holder: Holder
    throttled: bool
    retry_after: float | None
    unavailable: bool = False
    """Whether the model serves nobody, and no wait will change that."""


class Release(Frozen, frozen=True):
    """The holder needs nothing more, whether it was waiting or had a permit. `tokens` is what a reply really took."""

    holder: Holder
    tokens: int | None = None


class _Tick(Frozen, frozen=True):
    lane: int


class _HoldOver(Frozen, frozen=True):
    lane: int
    prefix: bytes
    deadline: float


class _Ticket:
    """One model turn, through all its tries."""

    reply: Future[Grant]

    def __init__(self, request: Permit, successes: int) -> None:
        self.request = request
        self.held = self.caching = False
        self.setbacks = 0
        self.successes_seen = successes


class _Lane:
    def __init__(self, model: Model, now: float) -> None:
        # Kept alive, or a new model could get its id and inherit its waits.
        self.model = model
        self.queue: OrderedDict[_Ticket, None] = OrderedDict()
        self.prefixes: Prefixes[_Ticket] = Prefixes()
        self.holds: dict[tuple[bytes, float], asyncio.TimerHandle] = {}
        self.failures_in_a_row = 0
        self.down_until: float | None = None
        self.tickets = 0
        self.running = 0
        self.successes = 0
        self.timer: asyncio.TimerHandle | None = None
        self.used_at = self.quiet_until = self.next_request = self.next_tokens = now
        # Once the provider has throttled, `window` is how many requests it seems to take at once. It widens by one
        # after `patience` windows of successes. Patience doubles when a widening is throttled, and halves only when
        # one has held until the next, since each wrong guess costs the whole lane a wait.
        self.window: int | None = None
        self.patience = 1
        self.widened = False
        self.streak = 0

    @property
    def opens_at(self) -> float:
        return max(self.quiet_until, self.next_request, self.next_tokens)

    def throttle(self, now: float, seconds: float) -> None:
        if now >= self.quiet_until:
            self.patience = min(self.patience * 2, MAX_PATIENCE)
        self.quiet_until = max(self.quiet_until, now + seconds)
        self.window = max(1, min(self.running, self.window or self.running))
        self.widened = False
        self.streak = 0

    def succeed(self) -> None:
        self.successes += 1
        self.failures_in_a_row, self.down_until = 0, None
        self.streak += 1
        if self.window is not None and self.streak >= self.window * self.patience:
            self.window += 1
            if self.widened:
                self.patience = max(1, self.patience // 2)
            self.widened = True
            self.streak = 0

    def requeue(self, tickets: list[_Ticket]) -> None:
        """Put tickets that were held for a prefix back at the front, where they were."""
        for ticket in reversed(tickets):
            self.queue[ticket] = None
            self.queue.move_to_end(ticket, last=False)

    def settle(self, ticket: _Ticket, now: float, *, answered: bool) -> None:
        if prefixes := ticket.request.prefixes:
            self.requeue(self.prefixes.settle(ticket, prefixes, now, written=answered and ticket.caching))

    def go_down(self, now: float) -> None:
        """Send every waiting request that has a fallback there."""
        if self.down_until is None:
            self.requeue(self.prefixes.open_all())
            for ticket in [ticket for ticket in self.queue if ticket.request.has_fallback]:
                del self.queue[ticket]
                ticket.reply.set("down")
        self.down_until = now + DOWN_SECONDS

    def cancel_timers(self) -> None:
        for timer in filter(None, (self.timer, *self.holds.values())):
            timer.cancel()


class Limiter(LoopActor):
    def __init__(self, kernel: Kernel, parent: Ref) -> None:
        super().__init__(kernel, parent)
        self._lanes: dict[int, _Lane] = {}
        self._tickets: dict[Holder, _Ticket] = {}

    def on_receive(self, message: Frozen) -> Any:
        match message:
            case Permit():
                self._enqueue(message)
            case Release():
                self._release(message)
            case Setback():
                return self._set_back(message)
            case Begun(holder):
                ticket = self._tickets[holder]
                self._lanes[ticket.request.quota.lane].settle(ticket, self.kernel.loop.time(), answered=True)
                self._admit(ticket.request.quota.lane)
            case _HoldOver(key, prefix, deadline) if lane := self._lanes.get(key):
                lane.holds.pop((prefix, deadline), None)
                lane.requeue(lane.prefixes.expire(prefix, deadline))
                self._admit(key)
            case _Tick(key) if key in self._lanes:
                self._admit(key)
        return None

    def on_stop(self) -> None:
        for lane in self._lanes.values():
            lane.cancel_timers()

    def _enqueue(self, request: Permit) -> None:
        key, now = request.quota.lane, self.kernel.loop.time()
        lane = self._lanes.get(key) or self._lanes.setdefault(key, _Lane(request.quota.model, now))
        ticket = self._tickets.get(request.holder)
        again = ticket is not None
        if ticket is None:
            ticket = self._tickets[request.holder] = _Ticket(request, lane.successes)
            lane.tickets += 1
        ticket.reply = self.defer()
        if request.has_fallback and lane.down_until is not None:
            if now < lane.down_until:
                ticket.reply.set("down")
                return
            lane.down_until = now + DOWN_SECONDS  # This request finds out for all.
        if request.prefixes and not again:
            lane.requeue(lane.prefixes.arrive(request.prefixes, now, gather=not request.caches))
        lane.queue[ticket] = None
        lane.queue.move_to_end(ticket, last=not again)
        self._admit(key)

    def _set_back(self, setback: Setback) -> float | None:
        ticket, now = self._tickets[setback.holder], self.kernel.loop.time()
        quota = ticket.request.quota
        lane = self._lanes[quota.lane]
        ticket.held = False
        lane.running -= 1
        lane.settle(ticket, now, answered=False)
        others_succeed, ticket.successes_seen = lane.successes > ticket.successes_seen, lane.successes
        # While the provider answers others, being throttled is only a queue, and does not use up this turn's tries.
        if not (setback.throttled and others_succeed and ticket.setbacks):
            ticket.setbacks += 1
        seconds = setback.retry_after
        if seconds is None:
            seconds = _backoff(ticket.setbacks, setback.throttled) * (1 - self.kernel.random.random() / 4)
        bearable = seconds <= MAX_RETRY_AFTER_SECONDS and not setback.unavailable
        spent = not bearable or ticket.setbacks > quota.max_retries
        if setback.throttled and bearable:
            # A long guess is this request's own wait. If it held back the others, their guesses would add up.
            guess = min(seconds, _backoff(ticket.setbacks, throttled=False))
            lane.throttle(now, guess if setback.retry_after is None else seconds)
        lane.failures_in_a_row += not setback.throttled
        outage = lane.failures_in_a_row >= max(FAILURES_OF_AN_OUTAGE, quota.max_retries + 1)
        if outage or not bearable or (spent and not others_succeed) or lane.down_until is not None:
            lane.go_down(now)
            spent |= ticket.request.has_fallback
        self._admit(quota.lane)
        return None if spent else seconds

    def _release(self, release: Release) -> None:
        ticket = self._tickets.pop(release.holder)
        quota = ticket.request.quota
        lane = self._lanes[quota.lane]
        lane.tickets -= 1
        lane.running -= ticket.held
        lane.used_at = self.kernel.loop.time()
        lane.settle(ticket, lane.used_at, answered=release.tokens is not None)
        lane.queue.pop(ticket, None)
        if release.tokens is not None:
            lane.succeed()
            if quota.tpm and release.tokens:
                lane.next_tokens += (release.tokens - ticket.request.tokens) * 60 / quota.tpm
        self._admit(quota.lane)

    def _admit(self, key: int) -> None:
        lane = self._lanes[key]
        now = self.kernel.loop.time()
        if lane.timer:
            lane.timer.cancel()
            lane.timer = None
        while lane.queue:
            ticket = next(iter(lane.queue))
            quota = ticket.request.quota
            if lane.running >= min(quota.max_concurrency, lane.window or quota.max_concurrency):
                return
            if now < lane.opens_at:
                lane.timer = self.tell_later(lane.opens_at - now, _Tick(key))
                return
            del lane.queue[ticket]
            if ticket.request.prefixes and self._hold_for_cache(key, ticket, now):
                continue
            # Requests are spread evenly, because providers enforce a minute's limit over shorter spans too.
            if quota.rpm:
                lane.next_request = max(lane.next_request, now - TIMER_SLACK_SECONDS) + 60 / quota.rpm
            if quota.tpm:
                lane.next_tokens = max(lane.next_tokens, now - TIMER_SLACK_SECONDS)
                lane.next_tokens += ticket.request.tokens * 60 / quota.tpm
            ticket.held = True
            lane.running += 1
            ticket.reply.set("go and cache" if ticket.caching else "go")
        if not lane.tickets:
            forget_at = max(lane.opens_at, lane.prefixes.forgotten_at)
            if lane.window or lane.down_until is not None:
                forget_at = max(forget_at, lane.used_at + LANE_MEMORY_SECONDS)
            if now < forget_at:
                lane.timer = self.tell_later(forget_at - now, _Tick(key))
            else:
                self._lanes.pop(key).cancel_timers()

    def _hold_for_cache(self, key: int, ticket: _Ticket, now: float) -> bool:
        """Hold a request that should wait for a prefix's writer, or else decide whether it caches its prefixes."""
        lane, prefixes = self._lanes[key], ticket.request.prefixes
        if hold := lane.prefixes.hold(ticket, prefixes, now):
            if hold not in lane.holds:
                lane.holds[hold] = self.tell_later(hold[1] - now, _HoldOver(key, *hold))
            return True
        ticket.caching = ticket.request.caches or lane.prefixes.is_shared(prefixes)
        if ticket.caching:
            lane.prefixes.send(ticket, prefixes, now)
        return False


def _backoff(setbacks: int, throttled: bool) -> float:
    doublings = min(setbacks - 1, 16)
    if throttled:
        return min(FIRST_THROTTLED_SECONDS * 4.0**doublings, MAX_THROTTLED_SECONDS)
    return min(FIRST_BACKOFF_SECONDS * 2.0**doublings, MAX_BACKOFF_SECONDS)
